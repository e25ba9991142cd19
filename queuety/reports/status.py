"""Snapshots of one workflow or one job."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from queuety import codec
from queuety.db import Database, database, jobs, workflows
from queuety.db.records import JobRecord
from queuety.db.tables import WHOLE_JOBS
from queuety.engine.definitions import read_definition
from queuety.engine.risks import Forecaster
from queuety.jobs import arguments, blocking, lifecycle
from queuety.jobs.options import read_options
from queuety.make_async import make_async
from queuety.reports.current_step import CurrentStep
from queuety.reports.progress import Progress, reported_by_job
from queuety.reports.reasons import why_it_waits
from queuety.statuses import WAITING, JobStatus, Risk, Role, WorkflowStatus
from queuety.workflows import start_times


@dataclass(frozen=True, slots=True)
class WorkflowSnapshot:
    """How a workflow stood when it was read. It does not change afterwards."""

    id: int
    name: str
    status: WorkflowStatus
    state: codec.State
    current_step: int
    step_name: str | None
    total_steps: int
    error_message: str | None
    deadline_at: datetime | None
    deadline_exceeded: bool
    waiting_for: list[str | int]
    created_at: datetime
    finished_at: datetime | None
    #: Counts visits to steps from 0. `approve` and `reject` take it to say what they answer.
    visit: int
    #: When it is forecast to end. It is None unless it has a deadline, and there is a forecast.
    expected_at: datetime | None
    #: Whether a check has forecast that it will miss its deadline.
    at_risk: bool
    tenant: str | None
    #: The counts of the current step's fan-out, or what its handler last reported.
    progress: Progress | None
    #: One sentence on why it has not ended. It is written for operators, and may name a host.
    reason: str | None
    #: The label of the definition that it runs on, if that has one.
    version: str | None
    #: When it starts or started, if it was dispatched for a later time.
    run_at: datetime | None


def workflow_status(id: int) -> WorkflowSnapshot:
    """Return a snapshot with the public state. Once completed, `current_step` is `total_steps`."""
    return read_workflow(database(), id)


def read_workflow(db: Database, id: int) -> WorkflowSnapshot:
    run = workflows.find(db, id)
    state = codec.decode(run.whole_state)
    definition = read_definition(db, run.definition_digest)
    step = definition.current_step(run.step_index, run.memo)
    index, total = run.step_index, len(definition.steps)
    if definition.function:  # Its later steps are not known yet.
        index, total = run.visit, run.visit + bool(step)
    current = CurrentStep(db, run, step)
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
        waiting_for=step.waiting_for(state) if step and run.status in WAITING else [],
        created_at=run.created_at,
        finished_at=run.finished_at,
        visit=run.visit,
        expected_at=Forecaster(db).expected_at(run),
        at_risk=run.risk == Risk.AT_RISK,
        tenant=run.tenant or None,
        progress=current.progress,
        reason=current.reason,
        version=definition.version or None,
        run_at=start_times.run_at_in(run.memo),
    )


aworkflow_status = make_async(workflow_status)


@dataclass(frozen=True, slots=True)
class JobSnapshot:
    """The status of a job.

    A step's arguments and result are left out, since they may be private.
    """

    id: int
    handler: str
    status: JobStatus
    attempts: int
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any
    error_message: str | None
    queue: str
    priority: int
    workflow_id: int | None
    created_at: datetime
    run_at: datetime
    finished_at: datetime | None
    #: Whether it is buried because it was cancelled or no longer needed, and not because it failed.
    cancelled: bool
    tenant: str | None
    #: What its handler last reported. It is None once the job has completed.
    progress: Progress | None
    #: One sentence on why it has not ended. It is written for operators, and may name a host.
    reason: str | None

    @classmethod
    def of(cls, db: Database, job: JobRecord) -> Self:
        is_call = job.role is Role.JOB or read_options(job.options).takes == "call"
        args, kwargs = arguments.read(job.arguments) if is_call and job.arguments else ((), {})
        has_result = not blocking.has_kept_outcome(job.result)
        return cls(
            id=job.id,
            handler=job.handler,
            status=job.status,
            attempts=job.attempts,
            args=list(args),
            kwargs=dict(kwargs),
            result=codec.decode(job.result) if is_call and has_result and job.result else None,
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
    """Return a snapshot of a job, or raise JobNotFound."""
    return read_job(database(), id)


def read_job(db: Database, id: int) -> JobSnapshot:
    return JobSnapshot.of(db, jobs.find(db, id, WHOLE_JOBS))


ajob_status = make_async(job_status)
