import re
from datetime import timedelta

import pytest

import queuety
from queuety.models import Job
from queuety.reports import listing
from tests.admin.pages import (
    ROOT,
    WORKFLOWS,
    do,
    failed_workflow,
    listed,
    offered,
    page,
    register_worker,
    words,
)
from tests.support import handlers, trail
from tests.support.driving import HOUR, PAST, claim, drain, flow, state
from tests.support.handlers import alert_and_explode, count, explode, explode_until_mended, scripted

pytestmark = pytest.mark.django_db


def test_the_list_has_filters(admin_client, monkeypatch):
    failed, missed = failed_workflow(), flow(count).dispatch(deadline=PAST)
    queuety.check_deadlines()
    soon = queuety.workflow("other").wait_for_input().dispatch(deadline=timedelta(minutes=59))
    later = flow(count).dispatch(deadline=timedelta(minutes=61))
    assert listed(admin_client) == [later, soon, missed, failed]
    assert listed(admin_client, status="failed") == [missed, failed]
    assert listed(admin_client, deadline="missed") == [missed]
    assert listed(admin_client, deadline="hour") == listed(admin_client, name="other") == [soon]
    assert listed(admin_client, name="\0") == listed(admin_client, status="nonsense") == []
    for few in (1, 100):
        monkeypatch.setattr(listing, "FEW", few)
        assert listed(admin_client, name="flow", status="failed") == [missed, failed]
        assert listed(admin_client, name="flow", deadline="hour") == []
    text = words(admin_client.get(WORKFLOWS))
    assert ("2 of 3: explode" in text, "58 min" in text or "59 min" in text) == (True, True)


def test_the_list_is_searched_by_id_key_and_subject(admin_client, admin_user):
    flow(count).dispatch_many([{}] * (admin_user.pk % 50 + 1))
    keyed = flow(count).dispatch(idempotency_key="Order 7")
    about = flow(count).dispatch(subject=admin_user)
    assert listed(admin_client, q=f" #{keyed} ") == listed(admin_client, q="Order 7") == [keyed]
    assert listed(admin_client, q=f"auth.User {admin_user.pk}") == [about]
    assert about in listed(admin_client, q=str(admin_user.pk))
    assert listed(admin_client, q="order 8") == listed(admin_client, q="9" * 40) == []


def test_one_page_has_the_error_first_and_then_the_steps_and_log(admin_client):
    text = page(admin_client, failed_workflow())
    parts = ["Failed at explode", "ValueError: boom", "handlers.py", "count_2 ○ not started"]
    parts += ["Where the time went", '"n": 1', "workflow started", "attempt failed"]
    assert sorted(parts, key=text.index) == parts


def test_the_time_chart_shows_queueing_attempts_waits_and_the_deadline(sim, admin_client):
    def slow(state):
        sim.advance(minutes=10)
        assert queuety.current().attempt > 1

    sim.replace(count, slow)
    built = queuety.workflow("w").then(count, backoff=600).delay(minutes=10).wait_for_input()
    run = built.must_complete_within(minutes=50, even_while_waiting=True).dispatch()
    sim.advance(hours=1)
    chart = admin_client.get(f"{WORKFLOWS}{run}/change/").context["chart"]
    bars = [[(bar.kind, round(float(bar.x[:-1]))) for bar in row.bars] for row in chart.rows]
    assert bars == [
        [("queued", 0), ("failed", 0), ("running", 39)],
        [("delay", 59)],
        [("wait", 78)],
    ]
    assert [(row.took, row.is_longest) for row in chart.rows][:2] == [
        ("30 min", True),
        ("10 min", False),
    ]
    assert chart.deadline == "98.04%"


def test_one_sentence_says_why_it_is_not_moving(sim, admin_client):
    def why(run):
        return admin_client.get(f"{WORKFLOWS}{run}/change/").context["report"].why

    waiting = queuety.workflow("w").wait_for_approval(timeout=3600).dispatch()
    assert why(waiting) == (
        "It has been waiting for signal 'approval' since 00:00:00, until 01:00:00."
    )
    waiter = queuety.workflow("w").wait_for_workflow(waiting).dispatch()
    assert why(waiter) == f"It has been waiting for workflow #{waiting} since 00:00:00."
    assert "in a delay" in why(queuety.workflow("w").delay(5).dispatch())
    retrying = flow(explode, backoff=90).dispatch()
    sim.drain()
    assert why(retrying) == "Attempt 2 is due at 00:01:30."
    run = flow(count, queue="mail").dispatch()
    register_worker(queues=["other"])
    assert why(run) == "No live worker serves queue 'mail'."
    register_worker(8)
    assert why(run) == "It has waited for its turn on queue 'mail' since 00:00:00."
    queuety.pause_queue("mail")
    assert why(run) == "Queue 'mail' is paused."
    queuety.pause_workflow(run)
    assert why(run).startswith("It is paused")
    first, second = flow(count, concurrency=queuety.Concurrency(1)).dispatch_many([{}, {}])
    claim()
    assert why(first).startswith("Attempt 1 has been running on ")
    assert why(second) == "It is held back by its concurrency limit of 1."


def test_progress_shows_as_a_bar(admin_client, script):
    @script
    def report(state):
        for done in range(1, 1501):
            queuety.current().progress(done, 2000, "rows")
        raise ValueError

    run = flow(scripted).dispatch()
    items = queuety.workflow("w").for_each("items", handlers.double).dispatch({"items": [1, "bad"]})
    drain()
    assert 'value="1500" max="2000"' in admin_client.get(f"{WORKFLOWS}{run}/change/").text
    assert (
        "1,500 of 2,000 rows" in page(admin_client, run),
        "1 of 2" in page(admin_client, items),
    ) == (True, True)


def test_parent_children_and_subject_are_links(admin_client, admin_user):
    built = queuety.workflow("w").start_workflows("items", flow(count), "ids")
    parent = built.dispatch({"items": [1] * 25}, subject=admin_user)
    children = state(parent)["ids"]
    text = admin_client.get(f"{WORKFLOWS}{parent}/change/").text
    assert f'href="/admin/auth/user/{admin_user.pk}/change/"' in text
    assert f'href="{WORKFLOWS}?parent={parent}"' in text
    assert listed(admin_client, parent=parent) == children[::-1]
    assert (
        f"{WORKFLOWS}{parent}/change/" in admin_client.get(f"{WORKFLOWS}{children[0]}/change/").text
    )


def test_a_deadline_handlers_traceback_is_shown(admin_client):
    run = flow(count).on_deadline(alert_and_explode).dispatch(deadline=PAST)
    queuety.check_deadlines()
    text = page(admin_client, run)
    assert "Deadline exceeded" in text
    assert "in alert_and_explode" in text


def test_a_large_state_or_a_long_history_gives_a_small_page(sim, admin_client, script):
    script(lambda state: {"again": state["rows"], "_next_step": "count"})
    built = flow(scripted, count).repeat_while("count", "n", max_iterations=3)
    large = built.dispatch({"rows": [{"text": "x" * 5000}] * 200, "big": 10**5000})
    long = flow(count).repeat_while("count", "n", max_iterations=100).dispatch()
    sim.drain()
    for run in (large, long):
        assert len(admin_client.get(f"{WORKFLOWS}{run}/change/").text) < 150_000


@pytest.mark.parametrize("missing", ["999999", "9" * 30, "abc"])
def test_an_unknown_id_is_not_found(admin_client, missing):
    assert admin_client.get(f"{WORKFLOWS}{missing}/change/").status_code == 404


def test_only_what_the_status_allows_is_offered(admin_client):
    def offers(run):
        return offered(admin_client, f"{WORKFLOWS}{run}/change/")

    always = ["extend", "signal", "fork", "cancel"]
    behind = ["extend", "signal", "rewind", "fork", "cancel"]
    assert offers(failed_workflow(deadline=HOUR)) == ["retry", *behind]
    waiting = queuety.workflow("w").wait_for_approval().dispatch(deadline=HOUR)
    assert offers(waiting) == ["approve", "reject", "pause", *always]
    queuety.pause_workflow(waiting)
    assert offers(waiting) == ["resume", *always]
    queuety.cancel_workflow(waiting)
    assert offers(waiting) == ["fork"]


def test_a_rewound_workflow_still_shows_its_history_and_a_fork_gets_a_number(admin_client):
    run = failed_workflow()
    text = words(do(admin_client, "workflow", "rewind", run, step="count"))
    for expected in ("explode ▸ running", "ValueError: boom", "To the state after count"):
        assert expected in text
    forked = words(do(admin_client, "workflow", "fork", run, step="", place="n", value="7"))
    assert state(int(re.search(r"was forked as #(\d+)", forked)[1])) == {"n": 7}


def test_the_latest_chunks_are_shown(admin_client):
    run = flow(handlers.count_out).dispatch()
    drain()
    assert 'The latest chunks of its stream 1"0\\n"2' in page(admin_client, run)


def test_a_signal_carries_its_data_unless_that_is_not_json(admin_client):
    run = queuety.workflow("w").wait_for_signal("go").dispatch()
    assert (
        "not valid JSON" in do(admin_client, "workflow", "signal", run, name="go", given="{").text
    )
    assert "is nan" in do(admin_client, "workflow", "signal", run, name="go", given="NaN").text
    do(admin_client, "workflow", "signal", run, name="go", given='{"n": 1}')
    assert state(run) == {"n": 1}


def test_a_buried_compensation_is_shown_and_can_be_retried(admin_client):
    built = flow(count).compensate_with(explode_until_mended).then(explode).max_attempts(1)
    run = built.compensate_on_failure().version("spring-2030").dispatch()
    drain()
    text = page(admin_client, run)
    assert ("Undoing count failed" in text, "spring-2030" in text) == (True, True)
    source = admin_client.get(f"{WORKFLOWS}{run}/change/").text
    assert (f"{WORKFLOWS}do/retry/" in source, f"{ROOT}job/do/retry/" in source) == (False, True)
    trail.open_gate("mended")
    do(admin_client, "job", "retry", Job.objects.get(role="compensation").pk)
    drain()
    assert "Undoing count failed" not in page(admin_client, run)
