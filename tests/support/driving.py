"""Running workflows in the test's own thread, and reading what became of them."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from threading import Barrier

import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connection, connections

import queuety
from queuety.conf import PRUNABLE
from queuety.db import database, workers
from queuety.db.lines import Head
from queuety.engine import timers
from queuety.engine.claim import Capacity, Claimant, claim_jobs, ready_jobs
from queuety.engine.complete import record_outcomes
from queuety.engine.queues import QueueSelector
from queuety.engine.retention import Pruning
from queuety.engine.work_cycle import work_cycle
from queuety.jobs.lifecycle import FAILURES, Ending, Outcome
from queuety.models import Job, LogEvent, Workflow
from queuety.statuses import Lane
from queuety.worker.once import work_once

START = datetime(2030, 1, 1, tzinfo=UTC)
PAST = datetime(2020, 1, 1, tzinfo=UTC)
HOUR = timedelta(hours=1)


def flow(*handlers, **options):
    built = queuety.workflow("flow")
    for handler in handlers:
        built = built.then(handler, **options)
    return built


def once(*flags):
    call_command("queuety_work", "--once", *flags)


def drain():
    while work_once():
        pass


def status(workflow_id):
    return queuety.workflow_status(workflow_id).status.value


def state(workflow_id):
    return queuety.workflow_status(workflow_id).state


def error(workflow_id):
    return queuety.workflow_status(workflow_id).error_message


def events(workflow_id):
    return list(LogEvent.objects.filter(workflow=workflow_id).values_list("event", flat=True))


def job_statuses(workflow_id):
    jobs = Job.objects.filter(workflow=workflow_id, role="step").order_by("id")
    return list(jobs.values_list("status", flat=True))


def blocked_jobs():
    return Job.objects.filter(gate__lt=0).order_by("id")


def all_rows():
    """Everything in queuety's tables, to show that a call wrote nothing."""
    models = apps.get_app_config("queuety").get_models()
    return {model.__name__: list(model.objects.order_by("pk").values()) for model in models}


def wait_until(condition, seconds=40):
    """Returns the condition's value."""
    give_up_at, pause = time.monotonic() + seconds, 0.005
    while not (value := condition()):
        assert time.monotonic() < give_up_at, "the condition never held"
        time.sleep(pause := min(1.5 * pause, 0.06))  # Long waits must not keep a core busy.
    return value


def in_thread(function, *args):
    """Start it on a connection of its own, and return a future."""

    def run():
        try:
            return function(*args)
        finally:
            connections.close_all()

    pool = ThreadPoolExecutor(1)
    future = pool.submit(run)
    pool.shutdown(wait=False)
    return future


def all_at_once(count, function):
    """Call `function(n)` in `count` threads that start together, and return the results."""
    barrier = Barrier(count)

    def run(n):
        connection.ensure_connection()
        barrier.wait()
        return function(n)

    futures = [in_thread(run, n) for n in range(count)]
    return [future.result() for future in futures]


def only_on(*vendors):
    return pytest.mark.skipif(connection.vendor not in vendors, reason=f"about {vendors} only")


with_row_locks = only_on("postgresql", "mysql")


def is_mysql():
    """Return whether the server is MySQL itself. Django's vendor is "mysql" for MariaDB too."""
    return connection.vendor == "mysql" and not connection.mysql_is_mariadb


def all_completed():
    return not Workflow.objects.exclude(status="completed").exists()


def job_state(job_id):
    return queuety.job_status(job_id).status.value


def all_jobs_finished():
    return not Job.objects.filter(finished_at=None).exists()


def claim(count=1000):
    """Take what is ready as a worker would, and leave it running."""
    db = database()
    timers.run_all_due(db)
    workers.beat(db, [workers.WorkerRecord(1, 0)])
    with db.transaction():
        return claim_jobs(db, Claimant(1), ready_jobs(db, {Lane.SHARED: None}, count))


def finish(claim, ending=Ending.SUCCEEDED):
    error = "boom" if ending in (*FAILURES, Ending.CRASHED) else ""
    assert record_outcomes(database(), [Outcome(claim.job, ending, error)]) == []


def prune(ages=None, **options):
    one_pass = Pruning(database(), ages or dict.fromkeys(PRUNABLE, timedelta(days=1)), **options)
    while one_pass.next_batch():
        pass
    return +one_pass.deleted


def turn(outcomes, room, *, worker_id=1, lane=Lane.SHARED, queue="default"):
    """Record and claim in one work cycle, as a worker does. Return the claims."""
    selector = QueueSelector()
    selector.update({queue: Head(0)}, 0)
    capacity = Capacity(Claimant(worker_id), lane, None, room, room, True)
    assert work_cycle(database(), capacity, selector, outcomes) == []
    return capacity.claimant.claims


def query(sql):
    """Its one value."""
    return database().fetch(sql)[0][0]
