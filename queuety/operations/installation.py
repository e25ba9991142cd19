"""What an operator can do to a queue, a schedule or a worker's process."""

from typing import Any

import queuety
from queuety import clock
from queuety.control.schedules import no_schedule
from queuety.db import database
from queuety.db import schedules as stored
from queuety.db.tables import table_name
from queuety.exceptions import InvalidValue
from queuety.models import Queue, Schedule, Worker
from queuety.operations.base import Needless, Refused, Result, Target
from queuety.reports import health, queues, schedules
from queuety.reports.counting import rows
from queuety.schedules import declared
from queuety.text import brief
from queuety.validation import as_id, valid_name


def _find_queue(name: str, lock: bool) -> Queue:
    """Find a queue. It has no row until it is first paused, so one is made to hold the lock."""
    found = rows(Queue).filter(pk=(name := valid_name(name, "A queue's name")))
    if lock:
        database().upsert(table_name("Queue"), ["name", "paused"], [(name, False)])
    return (found.select_for_update() if lock else found).first() or Queue(name=name, paused=False)


def _find_schedule(key: str, lock: bool) -> Schedule:
    """Find a schedule. One that is declared has no row until it is first used."""
    db, found = database(), rows(Schedule).filter(pk=key)
    if lock and key in declared.schedules:
        stored.create_or_lock(db, key, clock.now())
    row = (found.select_for_update() if lock else found).first() or schedules.new_row(key)
    if not (row.is_stored or key in declared.schedules):
        with queuety.tenant(stored.tenant_in(key)):
            raise no_schedule(db, row.name)
    return row


def _find_worker(key: str, lock: bool) -> Worker:
    found = rows(Worker).filter(pk=as_id(key) or 0)
    if worker := (found.select_for_update() if lock else found).first():
        return worker
    raise InvalidValue(f"No worker's process has the id {brief(key)}.")


QUEUE = Target(Queue, _find_queue)
SCHEDULE = Target(Schedule, _find_schedule)
WORKER = Target(Worker, _find_worker)


def _if_paused(row: Any) -> str | None:
    return Needless("it is paused already") if row.paused else None


def _if_not_paused(row: Any) -> str | None:
    return None if row.paused else Needless("it is not paused")


@QUEUE.operation("paused", _if_paused)
def pause_queue(queue: Queue) -> Result:
    """Start no more of a queue's jobs."""
    queuety.pause_queue(queue.name)
    is_known = queue.name in queues.names()
    return Result("" if is_known else "it has had no job lately, so check its spelling")


@QUEUE.operation("resumed", _if_not_paused)
def resume_queue(queue: Queue) -> None:
    """Start a queue's jobs again."""
    queuety.resume_queue(queue.name)


@SCHEDULE.operation("dispatched")
def run_schedule(row: Schedule) -> Result:
    """Dispatch a schedule now, and print the id of its job or workflow."""
    with queuety.tenant(row.tenant):
        made = queuety.run_schedule(row.name)
    return Result(made=(schedules.kind_of_run(row), made))


@SCHEDULE.operation("paused", _if_paused)
def pause_schedule(row: Schedule) -> None:
    """Stop a schedule's ticks, across deploys."""
    with queuety.tenant(row.tenant):
        queuety.pause_schedule(row.name)


@SCHEDULE.operation(
    "resumed", lambda row: None if schedules.needs_a_restart(row) else _if_not_paused(row)
)
def resume_schedule(row: Schedule) -> None:
    """Let a schedule run again, from its next tick."""
    with queuety.tenant(row.tenant):
        queuety.resume_schedule(row.name)


@SCHEDULE.operation("deleted", lambda row: None if row.is_stored else "it is declared in the code")
def delete_schedule(row: Schedule) -> None:
    """Delete a schedule that was set at run time."""
    with queuety.tenant(row.tenant):
        queuety.delete_schedule(row.name)


def _if_not_restartable(worker: Worker) -> str | None:
    if worker.must_restart:
        return Needless("it has been asked already")
    return None if worker.lane else "it runs one batch, and nothing would replace it"


@WORKER.operation("asked to restart with the same code", _if_not_restartable)
def restart_worker(worker: Worker) -> None:
    """Replace a worker's process, as to free its memory. This does not load new code."""
    if not any(line.is_alive for line in health.workers() if line.id == worker.pk):
        raise Refused("it has gone silent")
    rows(Worker).filter(pk=worker.pk).update(must_restart=True)
