"""Waiting for a workflow or a job to end."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Generic, TypeVar

from asgiref.sync import sync_to_async

from queuety.db import activity, database
from queuety.db.tables import JOBS, WORKFLOWS
from queuety.durations import Seconds, span
from queuety.exceptions import InvalidValue
from queuety.following import callers, watcher
from queuety.following.watches import EndWatch, Kind
from queuety.reports.status import JobSnapshot, WorkflowSnapshot, read_job, read_workflow
from queuety.validation import as_id, no_job, no_workflow

T = TypeVar("T")

_WORKFLOW = Kind(WORKFLOWS, read_workflow, no_workflow)
_JOB = Kind(JOBS, read_job, no_job)


def wait_workflow(id: int, timeout: Seconds) -> WorkflowSnapshot:
    """Return a workflow's snapshot as soon as it has ended, or as it stands at the timeout.

    A workflow has ended if it has completed, failed or been cancelled, and then has `finished_at`.
    An id that is unknown, or is deleted meanwhile, raises WorkflowNotFound. Waiting inside a
    transaction raises InvalidContext. A database outage raises only if it lasts to the timeout, and
    a database that hangs raises 10 s after it.

    In the simulator, this runs the work and moves the clock until the end or the timeout.
    """
    return _Wait(_WORKFLOW, id, timeout, callers.refuse_own_workflow).block()


async def await_workflow(id: int, timeout: Seconds) -> WorkflowSnapshot:
    """Wait as `wait_workflow` does, without a database connection of the caller's own."""
    return await _Wait(_WORKFLOW, id, timeout, callers.refuse_own_workflow).suspend()


def wait_job(id: int, timeout: Seconds) -> JobSnapshot:
    """Return a job's snapshot as soon as it is completed or buried, or as it stands at the timeout.

    An id that is unknown, or is deleted meanwhile, raises JobNotFound. In all else this behaves as
    `wait_workflow` does.
    """
    return _Wait(_JOB, id, timeout, callers.refuse_own_job).block()


async def await_job(id: int, timeout: Seconds) -> JobSnapshot:
    """Wait as `wait_job` does, without a database connection of the caller's own."""
    return await _Wait(_JOB, id, timeout, callers.refuse_own_job).suspend()


class _Wait(Generic[T]):
    def __init__(
        self, kind: Kind[T], id: object, timeout: Seconds, refuse_own: Callable[[int], None]
    ) -> None:
        if (allowed := span(timeout, "timeout")) < timedelta(0):
            raise InvalidValue(f"timeout must not be negative, not {allowed.total_seconds():g} s.")
        if not (row_id := as_id(id)):
            raise kind.not_found(id)
        if allowed:
            refuse_own(row_id)
        now = time.monotonic()
        self._timeout, self._alias = allowed, ""
        self._watch = EndWatch(
            kind=kind, id=row_id, poll_at=now, answer_at=now + allowed.total_seconds()
        )

    def block(self) -> T:
        return self._begin() or watcher.answer(self._alias, self._watch)

    async def suspend(self) -> T:
        def begin() -> T | None:
            callers.close_connections_of_request()
            return self._begin()

        return await sync_to_async(begin)() or await watcher.aanswer(self._alias, self._watch)

    def _begin(self) -> T | None:
        """Return the snapshot, unless the watcher has to be asked for it."""
        db, kind, id = database(), self._watch.kind, self._watch.id
        self._alias = db.alias
        if self._timeout:
            callers.refuse_transaction(db)
        if not callers.must_read_itself(db):
            return None
        if self._timeout and callers.simulate:
            callers.simulate(lambda: not activity.unfinished(db, kind.table, [id]), self._timeout)
        # Without a simulator, this is a test whose rows no worker can see. Waiting would be futile.
        return kind.read_snapshot(db, id)
