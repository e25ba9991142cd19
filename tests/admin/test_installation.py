from datetime import timedelta

import pytest

import queuety
from queuety.models import Worker
from queuety.reports import listing, queues
from tests.admin.pages import (
    JOBS,
    ROOT,
    do,
    failed_workflow,
    in_bulk,
    listed,
    register_worker,
    words,
)
from tests.support import handlers, jobs, trail
from tests.support.driving import claim, drain, flow, job_state, wait_until
from tests.support.jobs import echo, explode

pytestmark = pytest.mark.django_db

OVERVIEW = f"{ROOT}overview/"


def test_the_overview_of_an_empty_installation_says_what_is_missing(admin_client):
    text = words(admin_client.get(OVERVIEW))
    for expected in ("No worker is alive", "None has failed", "last checked: never"):
        assert expected in text


def test_failures_are_grouped_by_cause_and_each_group_can_be_listed(admin_client, script):
    def fail(state):
        raise LookupError(state["why"])

    script(fail)
    reasons = ["order 17 of 'Ann' is gone", "order 5 of 'Bo' is gone", "the disk is full"]
    runs = flow(handlers.scripted, max_attempts=1).dispatch_many({"why": why} for why in reasons)
    buried = [explode.dispatch(), explode.dispatch()]
    drain()
    overview = admin_client.get(OVERVIEW).context["overview"]
    causes = [(cause.step, sorted(cause.ids)) for cause in overview.causes["failed_workflows"]]
    assert causes == [("scripted", runs[:2]), ("scripted", runs[2:])]
    assert listed(admin_client, cause=overview.causes["failed_workflows"][0].key) == runs[1::-1]
    assert listed(admin_client, JOBS, cause=overview.causes["buried_jobs"][0].key) == buried[::-1]


def test_the_overview_has_queues_throughput_deadlines_and_the_last_check(sim, admin_client):
    echo.dispatch_many([{}] * 3), explode.dispatch()
    flow().delay(days=1).dispatch(deadline=timedelta(seconds=1))
    near = flow().delay(days=1).dispatch(deadline=timedelta(minutes=90))
    flow().delay(days=1).dispatch(deadline=timedelta(hours=9))
    queuety.pause_queue("mail")
    echo.using(queue="mail", priority=-5).dispatch()
    sim.advance(hours=1)
    echo.using(queue="mail").dispatch()
    response = admin_client.get(OVERVIEW)
    text, lanes = words(response), response.context["chart"].lanes
    assert [(lane.total, len(lane.bars)) for lane in lanes] == [(3, 1), (1, 1)]
    assert [workflow.pk for workflow, _ in response.context["near"]] == [near]
    assert "mail ‖ paused 2 1 h 0 none" in text
    assert "last checked: 59 min ago" in text


def test_a_deep_queue_is_counted_only_so_far_and_still_shows_its_oldest(sim, monkeypatch):
    monkeypatch.setattr(queues, "MAX_COUNTED", 1)
    echo.using(priority=-1, run_at=sim.now - timedelta(hours=2)).dispatch()
    echo.dispatch_many([{}] * 1005)
    [line] = queues.queues([])
    assert (str(line.ready), line.oldest_wait) == ("1,000+", timedelta(hours=2))
    assert str(queues.queues([], exact=True)[0].ready) == "1,006"


def test_jobs_are_listed_by_where_they_are(admin_client, monkeypatch):
    places = {"completed": echo.dispatch(), "buried": explode.dispatch()}
    drain()
    places["processing"], places["limited"] = jobs.for_tenant.dispatch_many([{"number": 1}] * 2)
    claim()
    places["ready"] = echo.using(queue="mail").dispatch()
    places["scheduled"] = echo.using(delay=60).dispatch()
    for place, job in places.items():
        assert (
            listed(admin_client, JOBS, status=place) == [job] == listed(admin_client, JOBS, q=job)
        )
    for query in ({"queue": "mail"}, {"queue": "mail", "status": "ready"}):
        assert listed(admin_client, JOBS, **query) == [places["ready"]]
    assert listed(admin_client, JOBS, q="explode") == [places["buried"]]
    run = failed_workflow()
    assert len(listed(admin_client, JOBS, workflow=run)) == 2
    monkeypatch.setattr(listing, "NEWEST_JOBS", 1)
    assert "Only the newest 1 jobs" in words(admin_client.get(JOBS, {"q": "explode"}))


def test_a_jobs_page_explains_it_and_it_can_be_retried_and_cancelled(admin_client):
    job = explode.dispatch("given")
    drain()
    text = words(admin_client.get(f"{JOBS}{job}/change/"))
    for expected in ("Buried ValueError: boom", "in explode", '"value": "given"'):
        assert expected in text
    assert "No live worker serves" in words(do(admin_client, "job", "retry", job))
    assert "Cancelled by admin" in words(do(admin_client, "job", "cancel", job))
    assert job_state(job) == "buried"


def test_a_bulk_retry_reports_a_job_whose_key_is_taken(admin_client):
    buried = [explode.using(unique_key=key).dispatch() for key in "ab"]
    drain()
    explode.using(unique_key="a").dispatch()
    assert "holds its unique key now" in in_bulk(admin_client, "retry", buried, JOBS).text
    assert [job_state(job) for job in buried] == ["buried", "pending"]


def test_queues_and_schedules_are_controlled_from_their_lists(admin_client):
    queuety.schedule("a/b", echo, cron="0 7 * * *")
    assert "a/b ‖ paused" in words(do(admin_client, "queue", "pause", "a/b"))
    assert "paused" not in words(do(admin_client, "queue", "resume", "a/b"))
    assert "‖ paused never" in words(do(admin_client, "schedule", "pause", "a/b"))
    assert "never" not in words(do(admin_client, "schedule", "run", "a/b"))
    assert "no schedule is declared" in words(do(admin_client, "schedule", "run", "other"))


def test_a_silent_worker_is_shown_as_such(admin_client):
    register_worker(queues=["mail"])
    assert "▸ alive jobs of mail" in words(admin_client.get(f"{ROOT}worker/"))
    Worker.objects.update(heartbeat_at=Worker.objects.get().heartbeat_at - timedelta(minutes=5))
    assert "✕ silent" in words(admin_client.get(f"{ROOT}worker/"))


def test_a_live_worker_shows_its_job_and_lets_it_finish_when_it_is_restarted(admin_client, workers):
    worker = workers.start_and_wait("--grace", 0.1, WORKER_TIMEOUT=3)
    job = jobs.report_progress.using(max_attempts=1).dispatch()
    echo.dispatch()
    wait_until(lambda: "3 of 4 rows" in words(admin_client.get(f"{JOBS}{job}/change/")))
    wait_until(lambda: "1 succeeded" in words(admin_client.get(OVERVIEW)))
    assert "last checked: never" not in words(admin_client.get(OVERVIEW))
    assert f'{job}/change/">report_progress #{job}<' in admin_client.get(f"{ROOT}worker/").text
    old = Worker.objects.get(lane="shared")
    assert listed(admin_client, JOBS, worker=old.pk) == [job]
    do(admin_client, "worker", "restart", old.pk)
    wait_until(lambda: Worker.objects.filter(lane="shared").count() == 2)
    beats = Worker.objects.filter(pk=old.pk).values_list("heartbeat_at", flat=True)
    long_after_the_grace = beats.get() + timedelta(seconds=1.5)
    wait_until(lambda: beats.get() > long_after_the_grace)
    assert job_state(job) == "processing"
    trail.open_gate()
    wait_until(lambda: job_state(job) == "completed" and not beats.exists())
    assert (len(trail.read("in")), worker.is_running) == (1, True)
