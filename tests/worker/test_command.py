"""The flags of queuety_work, and the loop when nothing goes wrong."""

from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.test import override_settings

import queuety
from queuety.models import Job, Step, Worker, Workflow
from tests.support import handlers, trail
from tests.support.driving import all_rows, flow, state, status, wait_until
from tests.support.handlers import count, gated, nothing
from tests.support.models import Write
from tests.support.processes import database_settings


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--once --drain", "cannot be used together"),
        ("--threads 0", "--threads must be from 1"),
        ("--threads many", "invalid int value"),
        ("--processes -1", "--processes must be from 1"),
        ("--once --batch-size 0", "--batch-size must be from 1"),
        ("--grace nan", "--grace must be from 0"),
        ("--max-jobs 0", "--max-jobs must be from 1"),
        ("--once --queue=", "--queue must be a string that is not empty"),
        ("--drain", "Use --once"),
    ],
)
def test_a_bad_flag_is_refused_and_nothing_is_written(flags, said):
    flow(count).dispatch()
    before = all_rows()
    with pytest.raises(CommandError, match=said):
        call_command("queuety_work", *flags.split())
    assert all_rows() == before


@pytest.mark.parametrize("flags", [[], ["--once"]])
def test_tables_that_are_not_migrated_give_one_clear_line(workers, tmp_path, flags):
    empty = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "empty.sqlite3")}
    worker = workers.start(*flags, "--skip-checks", settings={"DATABASES": {"default": empty}})
    assert worker.wait() == 1
    assert (
        worker.output == "CommandError: queuety's tables are not migrated. Run: manage.py migrate\n"
    )


def test_a_database_that_cannot_be_opened_gives_one_clear_line(workers):
    nowhere = {"default": database_settings(NAME="/no/such_database")}
    worker = workers.start(settings={"DATABASES": nowhere})
    assert worker.wait() == 1
    [line] = worker.output.splitlines()
    assert line.startswith("CommandError: Cannot use the database 'default'.")


def test_a_drain_runs_every_step_once_across_processes_and_leaves_nothing_behind(workers):
    built = flow(count, handlers.async_count).then(handlers.write, atomic=True).then(count)
    runs = built.dispatch_many([{}] * 300)
    workers.drain("--processes", 2)
    assert [workflow.state for workflow in Workflow.objects.all()] == [{"n": 4}] * 300
    assert len(trail.steps()) == Step.objects.count() == 1200
    assert sorted(Write.objects.values_list("workflow_id", flat=True)) == runs
    assert not Worker.objects.exists()


def test_a_drain_is_not_held_by_paused_future_or_other_queues_jobs(workers):
    paused = flow(count).dispatch()
    queuety.pause_workflow(paused)
    flow().delay(600).dispatch()
    flow(handlers.explode, backoff=600).dispatch()
    flow(count, queue="other").dispatch()
    mixed = flow(count).then(count, queue="mail").then(count, queue="other").dispatch()
    workers.drain("--queue", "default", "--queue", "mail")
    assert (sorted(trail.steps()), state(mixed)) == (["count", "count_2", "explode"], {"n": 2})


@pytest.mark.any_database
def test_a_drain_waits_for_another_workers_claim(workers):
    flow(gated).dispatch()
    workers.start()
    wait_until(trail.steps)
    draining = workers.start_and_wait("--drain")
    probe = flow(count).dispatch()
    wait_until(lambda: status(probe) == "completed")
    assert draining.is_running
    trail.open_gate()
    assert draining.wait() == 0


def test_a_worker_takes_up_delays_retries_signals_and_waits_as_they_come(workers):
    worker = workers.start_and_wait()
    target = flow().wait_for_signal("go").delay(0.2).then(count).dispatch()
    built = flow().wait_for_workflow(target)
    run = built.then(handlers.explode_until_mended, backoff=0.1, max_attempts=999).dispatch()
    queuety.signal(target, "go")
    wait_until(lambda: len(trail.steps(run)) >= 2)
    trail.open_gate("mended")
    wait_until(lambda: status(run) == "completed")
    assert state(run) == {"n": 2}
    wait_until(lambda: f"Workflow #{run}: explode_until_mended succeeded." in worker.output)


@pytest.mark.parametrize(
    ("flags", "at_once"), [(["--threads", 4], 4), (["--threads", 3, "--processes", 2], 6)]
)
@pytest.mark.any_database
def test_threads_and_processes_set_how_many_handlers_run_at_once(workers, flags, at_once):
    flow(gated).dispatch_many([{}] * 10)
    workers.start(*flags, DEADLINE_CHECK_INTERVAL=0.1)
    wait_until(lambda: len(trail.steps()) == at_once)
    probe = flow(count).dispatch(deadline=timedelta(seconds=0.5))
    wait_until(lambda: status(probe) == "failed")
    assert len(trail.steps()) == Job.objects.filter(status="processing").count() == at_once


def test_higher_priorities_go_first_across_queues(workers):
    runs = [flow(count, priority=n, queue=f"q{n % 2}").dispatch() for n in (1, 4, 3, 2)]
    workers.drain("--threads", 1, "--max-jobs", 1)
    assert [entry.workflow for entry in trail.read()] == [runs[n] for n in (1, 2, 3, 0)]


@pytest.mark.any_database
def test_a_flood_on_one_queue_does_not_starve_another(workers):
    flow(handlers.never_finish, priority=100, queue="flood").dispatch_many([{}] * 3000)
    run = flow(count, count).dispatch()
    workers.start()
    wait_until(lambda: status(run) == "completed")


def test_children_get_settings_that_no_module_has(transactional_db):
    run = flow(nothing).dispatch()
    with override_settings(
        QUEUETY={"RENAMED": {f"{handlers.__name__}.nothing": f"{handlers.__name__}.count"}}
    ):
        call_command("queuety_work", drain=True)
    assert state(run) == {"n": 1}
