"""Dispatching a schedule's runs, with its labels, its context and the time of each tick."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING

from queuety import clock, conf
from queuety.builders.jobs import JobCall
from queuety.db.records import JobRecord
from queuety.engine import dispatch
from queuety.exceptions import Mismatch
from queuety.jobs import middleware
from queuety.jobs.context import with_tick
from queuety.jobs.tenants import Labels, labelled
from queuety.schedules import targets
from queuety.schedules.declared import schedules
from queuety.schedules.targets import Target

if TYPE_CHECKING:
    from queuety.models import Schedule

#: Writes a run, notes it on the schedule's locked row, and returns its id.
Write = Callable[["Schedule"], int]


def target_of(row: "Schedule") -> Target:
    """Return what a schedule dispatches, or raise Mismatch if this code does not have it."""
    if not row.is_stored:
        if not (declared := schedules.get(row.key)) or declared.problem:
            raise Mismatch(
                f"This code does not declare the schedule {row.label}, or it cannot run."
            )
        return declared.target
    try:
        return targets.load(row.target or "", row.payload or "")
    except Mismatch as error:
        # The schedule is not named, so that all with the same cause are reported together.
        raise Mismatch(f"A schedule cannot run {row.runs}. {error}") from error.__cause__


def engine_target_of(row: "Schedule") -> Target | None:
    """Return what a schedule dispatches, or None if a job has to dispatch it."""
    if row.is_stored:
        if not targets.loads_without_project_code(row.target or ""):
            return None
    elif conf.settings().middleware:  # A stored schedule has the middleware's context already.
        return None
    target = target_of(row)
    return None if targets.needs_project_code(target) else target


def prepare(row: "Schedule", target: Target, tick: datetime) -> Write:
    """Run the project's code that a dispatch needs, and return a function that only writes."""
    with _on_behalf_of(row, tick):
        if isinstance(target, JobCall):
            job = target._new_job()
            return lambda locked: _note_run(locked, dispatch.dispatch_jobs([job])[0], is_job=True)
        builder = target.builder
        write = dispatch.prepare(builder._definitions, builder._as_stored(dict(target.state)))
    return lambda locked: _note_run(locked, write(), is_job=False)


class JobBatch:
    """The jobs of many ticks, which are inserted together because that is several times quicker."""

    def __init__(self) -> None:
        self._unwritten: list[tuple[Schedule, JobRecord]] = []

    def add(self, row: "Schedule", call: JobCall, tick: datetime) -> None:
        with _on_behalf_of(row, tick):
            self._unwritten.append((row, call._new_job()))

    def ends_with(self, row: "Schedule") -> bool:
        return bool(self._unwritten) and self._unwritten[-1][0] is row

    def write(self) -> None:
        groups = defaultdict(list)  # One dispatch takes the calls of one function.
        for row, job in self._unwritten:
            groups[job.handler, job.options].append((row, job))
        self._unwritten = []
        for group in groups.values():
            rows, jobs = zip(*group, strict=True)
            for row, job_id in zip(rows, dispatch.dispatch_jobs(jobs), strict=True):
                _note_run(row, job_id, is_job=True)


@contextmanager
def _on_behalf_of(row: "Schedule", tick: datetime) -> Iterator[None]:
    with labelled(**Labels.of(row)._asdict()):
        context = row.context if row.is_stored else middleware.captured_context()
        with middleware.carrying(with_tick(context, tick)):
            yield


def _note_run(row: "Schedule", run_id: int, *, is_job: bool) -> int:
    row.last_job_id, row.last_workflow_id = (run_id, None) if is_job else (None, run_id)
    row.last_run_at = clock.now()
    return run_id
