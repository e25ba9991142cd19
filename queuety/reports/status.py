"""Snapshots of one workflow or one job."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Self

from queuety import clock, codec
from queuety.db import Database, database, jobs, workflows
from queuety.db.backends.base import Lock
from queuety.db.records import JobRecord, WorkflowRecord
from queuety.db.tables import WHOLE_JOBS
from queuety.engine.definitions import read_definition
from queuety.engine.risks import Forecaster
from queuety.engine.unit_of_work import UnitOfWork
from queuety.exceptions import HandlerNotFound
from queuety.handlers import arguments, paths, typed
from queuety.jobs import blocking, lifecycle
from queuety.jobs.large_values import whole_arguments
from queuety.jobs.options import read_options
from queuety.make_async import make_async
from queuety.reports.current_step import CurrentStep
from queuety.reports.progress import Progress, reported_by_job
from queuety.reports.reasons import why_it_waits
from queuety.statuses import WARNED, JobStatus, Role, SlaStatus, WorkflowStatus
from queuety.workflows import slas, start_times
from queuety.workflows.clocks import Clock
from queuety.workflows.context import WorkflowContext
from queuety.workflows.definition import Definition


@dataclass(frozen=True, slots=True)
class SlaSnapshot:
    """The latest measurement of one SLA of a workflow, as it stood when it was read."""

    status: SlaStatus
    """Whether it is running or paused, or has been met, missed or cancelled."""
    due_at: datetime | None
    """When its goal is or was to be used up. It is None while it is paused."""
    used: timedelta
    """The time that it has counted, which leaves out pauses and closed hours."""
    goal: timedelta
    """The time that it is allowed."""
    ended_at: datetime | None
    """When it was met or cancelled, even after a miss. It is None until then."""


@dataclass(frozen=True, slots=True)
class WorkflowSnapshot:
    """A workflow as it stood when it was read. The snapshot does not change afterwards."""

    id: int
    """The id that `dispatch` returned."""
    name: str
    """The workflow's name."""
    status: WorkflowStatus
    """Whether it is running, waiting or paused, or how it has ended."""
    state: codec.State
    """The public state, which leaves out keys that start with `_` and the values of secrets."""
    current_step: int
    """The index of the step that it is at, from 0. It equals `total_steps` once completed."""
    step_name: str | None
    """The name of the step that it is at, or None once it has completed."""
    total_steps: int
    """The number of its steps. A durable function counts only the steps that it has reached."""
    error_message: str | None
    """Why it failed, or None."""
    deadline_at: datetime | None
    """Its hard deadline, or None if it has none."""
    deadline_exceeded: bool
    """Whether it has failed because its deadline passed."""
    waiting_for: list[str | int]
    """The names of the signals, keys of the events or ids of the workflows that it waits for.

    For a race, the list also has the name that each of its sleeps, jobs and children was given.
    """
    created_at: datetime
    """When it was dispatched."""
    finished_at: datetime | None
    """When it completed, failed or was cancelled. It is None until then."""
    visit: int
    """The number of the current visit to a step, from 0. Pass it to `approve` or `reject`."""
    expected_at: datetime | None
    """When it is forecast to end. It is None if there is no deadline or no forecast."""
    at_risk: bool
    """Whether a deadline check has found that it is past its deadline, or is likely to miss it."""
    tenant: str | None
    """The tenant that it was dispatched for, or None."""
    progress: Progress | None
    """The counts of the current step's items, or what its handler last reported, or None."""
    reason: str | None
    """One sentence for operators on why it has not ended, or None. It may name a host or a key."""
    version: str | None
    """The `version` label of its definition, or None."""
    run_at: datetime | None
    """The `run_at` that it was dispatched with, or None."""
    result: Any
    """What a durable function returned, as it is annotated. It is None until that has completed."""
    slas: dict[str, SlaSnapshot]
    """The latest measurement of each SLA that it has started, by the SLA's name."""


def workflow_status(id: int) -> WorkflowSnapshot:
    """Return a snapshot of a workflow, or raise `WorkflowNotFound`."""
    return read_workflow(database(), id)


def _result(path: str, stored: object, *, as_stored: bool) -> Any:
    """Convert a result. It stays as it is stored if the code has gone, or no longer fits it."""
    with suppress(HandlerNotFound, typed.DoesNotFit):
        if not (as_stored or stored is None):
            return typed.loaded_result(paths.find(path), stored)
    return codec.without_secrets(stored)


def _slas_of(db: Database, run: WorkflowRecord, definition: Definition) -> dict[str, SlaSnapshot]:
    ctx = WorkflowContext(run, definition, UnitOfWork(db), clock.now())
    ctx.read_clocks = {r.name: Clock(r) for r in workflows.latest_clocks(db, [run.id], Lock.NONE)}
    slas.preview(ctx)
    return {
        name: SlaSnapshot(c.row.status, c.row.due_at, c.used(ctx.now), c.goal, c.row.ended_at)
        for name, c in ctx.clocks.items()
    }


def read_workflow(db: Database, id: int, *, as_stored: bool = False) -> WorkflowSnapshot:
    run = workflows.find(db, id)
    state = codec.decode(run.whole_state)
    definition = read_definition(db, run.definition_digest)
    step = definition.current_step(run.step_index, run.memo)
    index, total = run.step_index, definition.total_steps
    if total is None:
        index, total = run.visit, run.visit + bool(step)
    current, result = CurrentStep(db, run, step), None
    if definition.function and run.status is WorkflowStatus.COMPLETED:
        result = _result(definition.function.handler, state.get("result"), as_stored=as_stored)
    return WorkflowSnapshot(
        id=run.id,
        name=definition.name,
        status=run.status,
        state=codec.public(state),
        current_step=index,
        step_name=step.name if step else None,
        total_steps=total,
        error_message=run.error_message,
        deadline_at=run.deadline_at,
        deadline_exceeded=bool(run.deadline_exceeded),
        waiting_for=step.waiting_for(state) if step and step.is_waiting(run) else [],
        created_at=run.created_at,
        finished_at=run.finished_at,
        visit=run.visit,
        expected_at=Forecaster(db).expected_at(run),
        at_risk=run.risk in WARNED,
        tenant=run.tenant or None,
        progress=current.progress,
        reason=current.reason,
        version=definition.version or None,
        run_at=start_times.run_at_in(run.memo),
        result=result,
        slas=_slas_of(db, run, definition) if run.has_slas else {},
    )


aworkflow_status = make_async(workflow_status)


@dataclass(frozen=True, slots=True)
class JobSnapshot:
    """A job as it stood when it was read. The snapshot does not change afterwards.

    The job of a builder's step shows no arguments and no result, since they may be private.
    """

    id: int
    """The id that `dispatch` returned."""
    handler: str
    """The dotted path of its function."""
    status: JobStatus
    """Whether it is pending or running, or how it has ended."""
    attempts: int
    """How many attempts it has used."""
    args: list[Any]
    """Its positional arguments, as they are stored. The value of a secret is left out."""
    kwargs: dict[str, Any]
    """Its keyword arguments, as they are stored. The value of a secret is left out."""
    result: Any
    """What its function returned, as it is annotated. It is None until the job has completed."""
    error_message: str | None
    """Its latest error, or None."""
    queue: str
    """The name of its queue."""
    priority: int
    """Its priority, from -100 to 100. A higher one is claimed first."""
    workflow_id: int | None
    """The id of its workflow, or None for a plain job."""
    created_at: datetime
    """When it was dispatched."""
    run_at: datetime
    """When it is due, or was last due."""
    finished_at: datetime | None
    """When it completed or was buried. It is None until then."""
    cancelled: bool
    """Whether it is buried because it was cancelled or not needed, and not because it failed."""
    tenant: str | None
    """The tenant that it was dispatched for, or None."""
    progress: Progress | None
    """What its handler last reported, or None. It is None again once the job has completed."""
    reason: str | None
    """One sentence for operators on why it has not ended, or None. It may name a host or a key."""

    @classmethod
    def of(cls, db: Database, job: JobRecord, *, as_stored: bool = False) -> Self:
        options = read_options(job.options)
        is_call = job.role is Role.JOB or options.takes == "call"
        args, kwargs = (
            arguments.read(whole_arguments(db, job)) if is_call and job.arguments else ((), {})
        )
        has_result = not blocking.has_kept_outcome(job.result)
        result = codec.decode(job.result) if is_call and has_result and job.result else None
        return cls(
            id=job.id,
            handler=job.handler,
            status=job.status,
            attempts=job.attempts,
            args=codec.without_secrets(list(args)),
            kwargs=codec.without_secrets(kwargs),
            result=_result(job.handler, result, as_stored=as_stored or bool(options.runner)),
            error_message=job.error_message,
            queue=job.queue,
            priority=job.priority,
            workflow_id=job.workflow_id,
            created_at=job.created_at,
            run_at=job.run_at,
            finished_at=job.finished_at,
            cancelled=lifecycle.is_cancelled(job),
            tenant=job.tenant or None,
            progress=None if job.status is JobStatus.COMPLETED else reported_by_job(db, job.id),
            reason=why_it_waits(db, job),
        )


def job_status(id: int) -> JobSnapshot:
    """Return a snapshot of a job, or raise `JobNotFound`."""
    return read_job(database(), id)


def read_job(db: Database, id: int, *, as_stored: bool = False) -> JobSnapshot:
    return JobSnapshot.of(db, jobs.find(db, id, WHOLE_JOBS), as_stored=as_stored)


ajob_status = make_async(job_status)
