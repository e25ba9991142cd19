"""`durable.first`: the earliest step by the recorded times wins, whenever a worker looks."""

import random
from contextlib import suppress
from datetime import timedelta

import pytest

import queuety
from queuety import durable
from queuety.clock import now
from queuety.db import database
from queuety.engine.complete import record_outcomes
from queuety.jobs.lifecycle import Ending, Outcome
from queuety.models import EventWait, Job, Join, Signal, Wait, Workflow
from queuety.worker.functions.cache import cache
from queuety.worker.once import work_once
from tests.support import functions, trail
from tests.support.driving import HOUR, START, claim, drain, error, events, finish, state, status
from tests.support.functions import calls, fragile, note, patient, scripted, undoing


def hours():
    return (durable.now() - START) / HOUR


def review_or_stop(**more):
    stop = durable.wait_for_signal("stop", match={"by": "customer"})
    return durable.first(review=durable.wait_for_decision("review"), stop=stop, **more)


@pytest.fixture
def unattended(db, clock, write):
    """Starts a body. No worker runs while `clock` moves."""

    def start(body):
        run = scripted.dispatch(write(body))
        drain()
        return run

    yield start
    cache.clear()


def test_a_race_shows_all_that_it_waits_for_and_gives_the_winner(start, sim):
    @start
    async def run(_):
        name, decision = await review_or_stop(paid=durable.wait_for_event("charge:1"))
        return [name, decision.approved, decision.data]

    snapshot = queuety.workflow_status(run)
    assert snapshot.status == "waiting_for_signal"
    assert snapshot.waiting_for == ["approval", "rejection", "stop", "charge:1"]
    assert """stop (signal 'stop' with {"by": "customer"}), paid (the event""" in snapshot.reason
    queuety.signal(run, "stop", {"by": "somebody else"})
    queuety.approve(run, "fine", step="review")
    sim.drain()
    assert state(run)["result"] == ["review", True, "fine"]
    assert not EventWait.objects.exists()


def test_a_tie_goes_to_the_first_name_and_the_loser_consumes_nothing(sim, write):
    async def body(_):
        wait = durable.wait_for_signal
        won = await durable.first(b=wait("b"), a=wait("a"), job=note.call("never"))
        return [*won, await wait("a")]

    run = scripted.dispatch(write(body))
    queuety.signal(run, "a", 1)
    queuety.signal(run, "b", 2)
    sim.drain()
    assert (state(run)["result"], calls()) == (["b", 2, 1], [])


def test_an_answer_to_a_question_that_lost_answers_no_later_one(unattended, clock):
    @unattended
    async def run(_):
        await review_or_stop(nap=durable.sleep(HOUR))
        await durable.wait_for_decision()

    clock.tick(2 * HOUR)
    with pytest.raises(queuety.InvalidTransition, match="too late"):
        queuety.approve(run)
    drain()
    assert (status(run), Signal.objects.count()) == ("waiting_for_signal", 0)


def test_a_timeout_is_told_from_a_failure_also_in_a_replay(start, sim):
    @start
    async def run(_):
        seen = []
        for racers, timeout in [
            (lambda: {"job": fragile.call("luck")}, HOUR),
            (lambda: {"job": note.using(delay=2 * HOUR).call()}, HOUR),
            (lambda: {"own": durable.wait_for_event("never", timeout=HOUR)}, None),
        ]:
            try:
                await durable.first(stop=durable.wait_for_signal("x"), **racers(), timeout=timeout)
            except (durable.TimedOut, durable.StepFailed) as failure:
                seen.append([type(failure).__name__, hours()])
        return seen

    sim.advance(hours=5)
    assert state(run)["result"] == [["StepFailed", 0], ["TimedOut", 1], ["TimedOut", 2]]
    assert calls() == ["luck"]


@pytest.mark.parametrize("atomic", [False, True])
def test_a_job_that_wins_cancels_the_other_calls(start, atomic):
    @start
    async def run(_):
        later = note.using(delay=HOUR).call("never")
        quick = note.using(atomic=atomic).call("quick")
        return list(await durable.first(child=patient.call("child"), later=later, quick=quick))

    assert state(run)["result"] == ["quick", "quick"]
    assert Workflow.objects.get(name="patient").status == "cancelled"
    assert not Job.objects.filter(finished_at=None).exists()
    assert Join.objects.count() == Wait.objects.count() == 0


def test_a_signal_beats_a_job_that_is_running_and_its_result_is_dropped(db, clock, write):
    async def body(_):
        won = await durable.first(job=note.call(1), stop=durable.wait_for_signal("stop"))
        return [*won, await durable.wait_for_signal("go")]

    run = scripted.dispatch(write(body))
    work_once()
    [running] = claim()
    snapshot = queuety.workflow_status(run)
    assert (snapshot.status, snapshot.waiting_for) == ("running", ["job", "stop"])
    queuety.signal(run, "stop", "now")
    assert queuety.job_status(running.job.id).cancelled
    finish(running)
    queuety.signal(run, "go", "on")
    drain()
    assert state(run)["result"] == ["stop", "now", "on"]


@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize(("outage", "recorded_after"), [(0, 0.1), (HOUR, 2), (0, None)])
def test_a_job_that_had_returned_wins_though_it_is_recorded_later(
    db, clock, write, in_child, outage, recorded_after
):
    async def child(_):
        await note.using(delay=1).call(1)

    async def body(_):
        call = scripted.call(write(child)) if in_child else note.using(delay=1).call(1)
        return (await durable.first(stop=durable.wait_for_signal("stop"), call=call, timeout=60))[0]

    run = scripted.dispatch(write(body))
    drain()
    clock.tick(timedelta(seconds=1))
    [running] = claim()
    outcome = Outcome(running.job, Ending.SUCCEEDED, output="1")
    outcome.started_at = outcome.finished_at = now()
    clock.tick(outage or timedelta(seconds=1))
    if not outage:
        queuety.signal(run, "stop")
    drain()
    clock.tick(timedelta(seconds=recorded_after or 0.3))
    drain()
    record_outcomes(database(), [outcome])
    clock.tick(timedelta(seconds=6))
    drain()
    assert state(run)["result"] == ("call" if recorded_after else "stop")


@pytest.mark.parametrize("seed", range(12))
def test_an_outage_changes_no_winner(unattended, clock, write, seed):
    """Each racer ends at a random hour. Workers look at random moments, or only afterwards."""
    chance = random.Random(seed)
    names = ["signal", "event", "sleep", "child", "grandchild", "timeout"]
    at = dict(zip(names, chance.sample(range(1, 9), len(names)), strict=True))

    async def napper(length):
        await durable.sleep(length * HOUR / 2)
        await durable.sleep(length * HOUR / 2)

    async def parent(length):
        await scripted.call("napper", length)

    write(napper), write(parent)

    @unattended
    async def run(_):
        with suppress(durable.TimedOut):
            name, _ = await durable.first(
                signal=durable.wait_for_signal("go"),
                event=durable.wait_for_event("paid"),
                sleep=durable.sleep(at["sleep"] * HOUR),
                child=scripted.call("napper", at["child"]),
                grandchild=scripted.call("parent", at["grandchild"]),
                timeout=at["timeout"] * HOUR,
            )
            return [name, hours()]
        return ["timeout", hours()]

    for hour in range(1, 14):
        clock.tick(HOUR)
        if hour == at["signal"]:
            with suppress(queuety.InvalidTransition):
                queuety.signal(run, "go")
        if hour == at["event"]:
            queuety.publish("paid")
        if hour > 9 or chance.random() < 0.15:
            for _ in range(4):
                drain()
    assert state(run)["result"] == [min(at, key=at.get), min(at.values())]
    assert not Workflow.objects.filter(finished_at=None).exists()


@pytest.mark.parametrize("order", [("child", "nap"), ("nap", "child")])
def test_a_tie_between_a_child_and_a_sleep_goes_to_the_first_name(start, sim, write, order):
    async def napper(_):
        await durable.sleep(HOUR)

    write(napper)

    @start
    async def run(_):
        racers = {"child": scripted.call("napper"), "nap": durable.sleep(HOUR)}
        idle = patient.call("idle")
        return (await durable.first(**{name: racers[name] for name in order}, idle=idle))[0]

    sim.advance(hours=1)
    assert state(run)["result"] == order[0]


def test_a_paused_race_decides_by_what_came_first(start, sim):
    @start
    async def run(_):
        return (await review_or_stop(job=note.using(delay=HOUR).call()))[0], hours()

    queuety.pause_workflow(run)
    sim.advance(hours=2)
    queuety.signal(run, "stop", {"by": "customer"})
    sim.advance(hours=2)
    queuety.resume_workflow(run)
    sim.drain()
    assert (list(state(run)["result"]), calls()) == (["stop", 2], [])


def test_a_retry_runs_the_same_job_again_beside_a_new_child(start, sim):
    @start
    async def run(_):
        await note.call("before")
        work = fragile.call(str(durable.uuid()))
        return (await durable.first(work=work, child=patient.call("child"), timeout=HOUR))[0]

    assert error(run).startswith("ValueError: no ")
    sim.advance(hours=3)
    (trail.folder() / "mended").touch()
    queuety.retry_workflow(run)
    sim.drain()
    assert state(run)["result"] == "work"
    first, second = [each for each in calls(run) if each != "before"]
    assert (first, calls().count("before")) == (second, 1)
    assert Job.objects.filter(step_name="first", item=0).count() == 1
    assert [each.status for each in Workflow.objects.filter(name="patient")] == ["cancelled"] * 2


def test_a_retry_moves_no_sleep_that_was_given_a_moment(start, sim):
    @start
    async def run(_):
        renewal = durable.sleep_until(START + 5 * HOUR)
        return (await durable.first(renewal=renewal, timeout=3 * HOUR))[0], hours()

    sim.advance(hours=4)
    queuety.retry_workflow(run)
    sim.advance(hours=9)
    assert list(state(run)["result"]) == ["renewal", 5]


def test_a_retry_of_a_race_that_started_no_call_does_not_wait_for_ever(start, sim):
    @start
    async def run(_):
        return (
            await durable.first(job=note.call(), stop=durable.wait_for_signal("stop"), timeout=0)
        )[0]

    assert error(run).startswith("Timed out after 0 s")
    queuety.signal(run, "stop")
    queuety.retry_workflow(run)
    sim.drain()
    assert (state(run)["result"], calls()) == ("stop", [])


def test_a_retry_after_a_timeout_takes_the_signal_that_came_late(start, sim):
    @start
    async def run(_):
        return (await review_or_stop(timeout=START + HOUR))[0]

    sim.advance(hours=2)
    assert error(run) == "Timed out after 3600 s of waiting for the first of review, stop"
    queuety.signal(run, "stop", {"by": "customer"})
    queuety.retry_workflow(run)
    sim.drain()
    assert state(run)["result"] == "stop"


def test_cancelling_a_race_cancels_its_children_and_unwinds(start, sim):
    async def body(_):
        try:
            await durable.first(child=patient.call("child"), paid=durable.wait_for_event("paid"))
        finally:
            await note.call("unwound")

    queuety.cancel_workflow(start(body, undoing))
    sim.drain()
    assert calls() == ["child", "undo child", "unwound"]
    assert not EventWait.objects.exists()


def test_a_job_that_succeeds_after_a_cancellation_still_wins_and_is_undone(db, clock, write):
    async def body(_):
        name, _ = await durable.first(job=note.call(1), stop=durable.wait_for_signal("stop"))
        durable.compensate(note.call(f"undo {name}"))
        await durable.sleep(HOUR)

    run = scripted.dispatch(write(body))
    work_once()
    [running] = claim()
    queuety.cancel_workflow(run)
    finish(running)
    drain()
    assert calls() == ["undo job"]


def test_a_race_of_waits_outlasts_its_deadline_and_one_with_a_job_does_not(sim, write):
    async def body(with_job):
        await review_or_stop(**{"job": note.using(delay=9 * HOUR).call()} if with_job else {})

    runs = [scripted.using(deadline=HOUR).dispatch(write(body), each) for each in (False, True)]
    sim.advance(hours=2)
    assert list(map(status, runs)) == ["waiting_for_signal", "failed"]
    queuety.retry_workflow(runs[1], extend_deadline=HOUR)
    sim.drain()
    assert status(runs[1]) == "completed"


@pytest.mark.parametrize("with_child", [False, True])
def test_a_race_goes_on_after_a_rewind_in_a_fork_and_in_an_import(start, sim, with_child):
    @start
    async def run(_):
        await note.call()
        child = {"child": patient.call("child")} if with_child else {}
        return list(await durable.first(paid=durable.wait_for_event("paid"), **child))

    copies = [queuety.fork_workflow(run), queuety.replay_workflow(queuety.export_workflow(run))]
    queuety.resume_workflow(copies[1])
    queuety.rewind_workflow(run, "note")
    sim.drain()
    queuety.publish("paid", 5)
    sim.drain()
    assert [state(each)["result"] for each in (run, *copies)] == [["paid", 5]] * 3
    assert not Workflow.objects.filter(finished_at=None).exists()


def test_a_replay_that_races_something_else_is_blocked(start, sim, write):
    @start
    async def run(_):
        await durable.first(a=durable.wait_for_event("a"), b=durable.sleep(HOUR))

    async def changed(_):
        await durable.first(a=durable.wait_for_event("other"), b=durable.sleep(HOUR))

    functions.bodies["run"] = changed
    sim.advance(hours=2)
    assert "job_blocked" in events(run)


@pytest.mark.parametrize(
    ("racers", "words"),
    [
        (dict, "takes 1 to 100 steps, not 0"),
        (lambda: {f"n{n}": durable.sleep(1) for n in range(101)}, "not 101"),
        (lambda: {"x" * 151: durable.sleep(1)}, "at most 150 characters"),
        (lambda: {"nap": 5}, "nap= is none of those"),
        (lambda: {"all": durable.gather([])}, "put it in a workflow"),
        (lambda: {n: durable.wait_for_decision(n) for n in "ab"}, "only one decision"),
    ],
)
def test_a_race_that_cannot_be_run_fails_with_the_cause(start, racers, words):
    @start
    async def run(_):
        await durable.first(**racers())

    assert words in error(run)
