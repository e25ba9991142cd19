"""What a function can rely on in a replay, what a replay costs, and accepting new arguments."""

import random
import tracemalloc
import uuid
import weakref
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db.models import Value
from django.db.models.functions import Replace
from django.utils import timezone, translation

import queuety
from queuety import durable
from queuety.db.workflows import RECENT_VISITS
from queuety.jobs.requests import Request
from queuety.models import LogEvent, Step
from queuety.worker.functions import cache as caching
from queuety.worker.functions.cache import cache
from queuety.worker.functions.running import run_job
from tests.admin import pages
from tests.deploys.checking import problems, report
from tests.support.driving import (
    HOUR,
    blocked_jobs,
    claim,
    drain,
    in_thread,
    once,
    state,
    status,
    wait_until,
)
from tests.support.functions import calls, note, other, scripted


@pytest.fixture(autouse=True)
def _empty_cache():
    yield
    cache.clear()


def test_one_claim_brings_the_short_histories_of_all_its_functions(
    db, clock, write, django_assert_num_queries
):
    @write
    async def counting(steps):
        for n in range(steps):
            await other.call(n)
        await durable.sleep(HOUR)
        return steps

    runs = {scripted.dispatch(counting, steps): steps for steps in (0, 3, 9, 10, 15)}
    drain()
    clock.tick(2 * HOUR)
    claims = claim()
    assert {each.job.workflow_id for each in claims} == runs.keys()
    for each in claims:
        steps = runs[each.job.workflow_id]
        with django_assert_num_queries(int(steps + 1 > RECENT_VISITS)):
            assert Request.read(run_job(each).output).value == str(steps)


def test_a_value_that_differs_in_a_replay_blocks_the_run_before_its_next_step(db, clock, write):
    @write
    async def body(_):
        reference = str(uuid.uuid4())
        await note.call(reference)
        await durable.sleep(HOUR)
        await note.call(reference)

    scripted.dispatch(body)
    drain()
    [problem] = problems()
    clock.tick(2 * HOUR)
    drain()
    assert (len(calls()), blocked_jobs().get().error_message) == (
        1,
        f"Blocked: {problem['reason']}",
    )
    assert "its arguments differ" in problem["reason"]
    assert f"{__file__}:" in problem["reason"]


@pytest.mark.parametrize("read", [uuid.uuid4, random.random, timezone.now, timezone.localdate])
def test_the_simulator_blocks_a_function_that_cannot_be_replayed_and_never_sleeps(sim, start, read):
    @start
    async def run(_):
        for value in (1, 2, str(read())):
            await note.call(value)

    sim.drain()
    assert (status(run), len(calls())) == ("running", 3)
    assert "at step 3" in blocked_jobs().get().error_message


def billing(wording="Hello", days=30, job=note):
    async def body(_):
        await job.call(wording)
        for month in (1, 2):
            await durable.sleep_until(durable.now() + timedelta(days=days))
            await job.call(f"{wording} {month}")

    return body


@pytest.mark.parametrize("by", ["function", "command", "admin"])
def test_an_upgrade_accepts_these_arguments_and_no_later_ones(
    sim, start, write, client, admin_user, by
):
    blocked = start(billing())
    sim.advance(days=20)
    sleeping = start(billing())
    write(billing("Hi", 28))
    sim.advance(days=11)
    assert (sum(each["count"] for each in problems()), blocked_jobs().count()) == (2, 1)
    if by == "command":
        assert report("workflow", "upgrade", "--all", "scripted") == {
            "upgraded": [blocked, sleeping]
        }
    for run in (blocked, sleeping):
        if by == "function":
            scripted.upgrade(run)
        elif by == "admin":
            client.force_login(admin_user)
            pages.form_on(client, "upgrade", run).post(client)
    assert problems() == []
    write(billing("Howdy", 28))
    assert problems()
    write(billing("Hi", 28))
    sim.advance(days=60)
    assert calls(blocked) == calls(sleeping) == ["Hello", "Hi 1", "Hi 2"]
    assert LogEvent.objects.filter(message__startswith="Accepted new arguments for 2").count() == 2


def test_an_upgrade_does_not_accept_another_step(start, write):
    start(billing())
    write(billing(job=other))
    with pytest.raises(CommandError, match=r"was not upgraded, .* step 1 was a call of"):
        call_command("queuety", "workflow", "upgrade", "--all", "scripted")
    assert problems()


def test_an_upgrade_mends_a_run_whose_function_now_uses_durable_uuid(sim, start, write):
    def using(make):
        async def body(_):
            await note.call(str(make()))
            await durable.sleep(HOUR)

        return body

    run = start(using(uuid.uuid4))
    write(using(durable.uuid))
    scripted.upgrade(run)
    sim.advance(hours=2)
    assert status(run) == "completed"


def test_uuids_and_random_values_are_a_runs_own_and_the_same_in_a_replay(sim, start):
    async def body(_):
        drawn = []
        for _ in range(2):
            drawn.append([durable.uuid().hex, durable.random().random()])
            await note.call([queuety.current().workflow_id, *drawn[-1]])
            await durable.sleep(HOUR)
        return drawn

    first, second = start(body), start(body)
    copy = queuety.fork_workflow(first, 0)
    imported = queuety.replay_workflow(queuety.export_workflow(second))
    queuety.resume_workflow(imported)
    assert problems() == []
    sim.advance(hours=3)
    for run in (first, second):
        assert calls(run) == [[run, *each] for each in state(run)["result"]]
    assert (state(copy)["result"][0], status(imported)) == (state(first)["result"][0], "completed")
    drawn = [value for run in (first, second, copy) for each in calls(run) for value in each[1:]]
    assert (len(set(drawn)), uuid.UUID(drawn[0]).version) == (10, 4)


def test_a_line_that_is_guarded_by_is_replaying_is_logged_once(sim, start):
    lines = []

    def log(line):
        if not durable.is_replaying():
            lines.append(line)

    @start
    async def run(_):
        try:
            for number in range(3):
                log(number)
                await note.call()
                await durable.sleep(HOUR)
        finally:
            log("end")

    for _ in range(3):
        assert problems() == []
        sim.advance(hours=1)
    assert (status(run), lines) == ("completed", [0, 1, 2, "end"])


class InGerman:
    def __init__(self, call_next):
        self.call_next = call_next

    def on_dispatch(self, context):
        context["language"] = "de"

    def __call__(self, run):
        with translation.override(run.context["language"]), timezone.override("Europe/Berlin"):
            return self.call_next(run)


def test_the_body_has_its_runs_context_language_and_zone_on_any_thread(
    transactional_db, write, settings
):
    settings.QUEUETY = {"MIDDLEWARE": [f"{__name__}.InGerman"]}

    @write
    async def body(_):
        me = queuety.current()
        for _ in range(3):
            locale = [translation.gettext("Monday"), timezone.get_current_timezone_name()]
            await note.call([me.workflow_id, me.tenant, me.context, me.scheduled_for, *locale])

    with queuety.tenant("acme"):
        run = scripted.dispatch(body)
    once(), once()
    assert problems() == []
    in_thread(drain).result()
    assert calls() == [[run, "acme", {"language": "de"}, None, "Montag", "Europe/Berlin"]] * 3


def test_a_zone_that_the_body_activates_lasts_on_another_thread(transactional_db, write):
    @write
    async def body(_):
        with timezone.override("Asia/Tokyo"):
            for _ in range(3):
                await note.call(timezone.get_current_timezone_name())

    scripted.dispatch(body)
    once(), once()
    in_thread(drain).result()
    assert calls() == ["Asia/Tokyo"] * 3


def test_the_check_counts_the_runs_in_which_each_patch_is_false(start, write):
    def with_patches(*names):
        async def body(_):
            for name in names:
                durable.patched(name)
            await durable.sleep(HOUR)

        return body

    start(with_patches("old")), start(with_patches("old")), start(with_patches("old", "new"))
    assert report("deploy", "check")["patches"] == [
        {"workflow": "scripted", "name": "new", "false_in": 2},
        {"workflow": "scripted", "name": "old", "false_in": 0},
    ]


@durable.workflow
async def patched_later():
    await durable.sleep(HOUR)
    durable.patched("unreached")


def test_the_check_lists_a_patch_that_no_run_has_reached(db):
    patched_later.dispatch()
    drain()
    assert [each["name"] for each in report("deploy", "check")["patches"]] == ["unreached"]


@queuety.job
def large(size):
    return "x" * size


def test_a_replay_and_a_check_hold_only_a_few_results_at_a_time(db, write, monkeypatch):
    monkeypatch.setattr("queuety.worker.functions.recorded.PIECE", 7)

    @write
    async def body(_):
        total = 0
        for _ in range(30):
            total += len(await large.call(200_000))
        await durable.wait_for_signal("go")
        return total

    run = scripted.dispatch(body)
    drain()
    queuety.rewind_workflow(run, 27)
    drain()
    cache.clear()
    problems()
    tracemalloc.start()
    try:
        assert problems() == []
        queuety.signal(run, "go")
        drain()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (state(run)["result"], peak < 2_000_000) == (6_000_000, True), peak


@pytest.mark.any_database
def test_loops_that_discard_their_results_do_not_push_each_other_out(db, write, monkeypatch):
    monkeypatch.setattr(caching, "MAX_BYTES", 300_000)
    starts = []

    @write
    async def body(_):
        starts.append(1)
        for _ in range(10):
            await large.call(50_000)

    runs = scripted.dispatch_many([{"body": body}] * 4)
    drain()
    assert ({status(run) for run in runs}, len(starts)) == ({"completed"}, 4)


class Local:
    def __init__(self, size):
        self.data = bytes(size)


@pytest.mark.any_database
def test_large_locals_are_bounded_and_freed_after_their_runs_have_ended(db, write, monkeypatch):
    alive = weakref.WeakSet()

    @write
    async def body(size):
        alive.add(local := Local(size))
        await note.using(delay=HOUR).call(len(local.data))

    runs = scripted.dispatch_many([{"body": body, "value": n} for n in [5_000_000] * 20 + [10]])
    drain()
    assert 1 < len(alive) <= 17
    for run in runs:
        queuety.cancel_workflow(run)  # Another process would unwind it, so this one is not told.
    monkeypatch.setattr(cache._sweeper, "_seconds", 0.01)
    wait_until(lambda: [len(each.data) for each in alive] == [10])


def calling(*values):
    async def body(_):
        for value in values:
            await note.call(value)
        await durable.wait_for_signal("go")

    return body


def test_calls_that_have_changed_places_are_never_accepted(start, write):
    run = start(calling("a", "b", "c"))
    write(calling("c", "b", "a"))
    with pytest.raises(queuety.InvalidTransition, match=r"steps 1 and 3, .* have changed places"):
        scripted.upgrade(run)


def test_the_steps_of_an_earlier_release_may_change_their_arguments_but_not_places(start, write):
    start(calling("a", "b"))
    Step.objects.update(encoded_output=Replace("encoded_output", Value('"='), Value('"')))
    write(calling("x", "y"))
    assert problems() == []
    write(calling("b", "c"))
    assert "have changed places" in problems()[0]["reason"]
