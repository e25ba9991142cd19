"""The rules for what a durable function asks for: to await a step, to return, or to fail."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from queuety import codec
from queuety.db.records import JobRecord, StepRecord
from queuety.exceptions import Mismatch
from queuety.jobs import lifecycle
from queuety.statuses import ENDED, Cancellation, Event, JobStatus, StepStatus, WorkflowStatus
from queuety.workflows import compensation, transitions
from queuety.workflows.context import WorkflowContext
from queuety.workflows.history import SIGNATURE, Signature
from queuety.workflows.steps.awaited import Awaited
from queuety.workflows.steps.base import OverBudget, StepFailed
from queuety.workflows.steps.function import (
    Failed,
    FailedEarlier,
    RunsFunction,
    make_current,
    read_step,
)

MAX_STEPS = 50_000


@dataclass(slots=True)
class Request:
    """Where a function has stopped. It has a `step`, or a `failed_visit`, or else it returned."""

    #: The step's arguments, the error of the failed step, or the return value.
    value: str = ""
    step: str = ""
    signature: str = ""
    location: str = ""
    #: The visit to the step whose failure the function has not caught.
    failed_visit: int | None = None
    #: The job spec and the arguments of each compensation that it has added since `last_visit`.
    compensations: list[list[str]] = field(default_factory=list)
    last_visit: int | None = None
    patches: list[str] = field(default_factory=list)

    def written(self) -> str:
        """Return it as text. The parts that are JSON already get lines, and are not escaped."""
        small = [
            self.location,
            self.failed_visit,
            self.compensations,
            self.last_visit,
            self.patches,
        ]
        return f"{codec.dump(small)}\n{self.step}\n{self.signature}\n{self.value}"

    @classmethod
    def read(cls, text: str) -> Self:
        small, step, signature, value = text.split("\n", 3)
        return cls(value, step, signature, *codec.load(small))


def on_function_job_finished(ctx: WorkflowContext, job: JobRecord, output: str) -> None:
    """Act on a job that ran the function. It has no effects, so a late one is simply dropped."""
    run = ctx.run
    if run.status not in ENDED:
        ctx.check_readable()
        ctx.memo  # noqa: B018  A damaged memo must block the job, and not make it look late.
    is_wanted = (
        run.status not in ENDED
        and isinstance(step := ctx.step, RunsFunction)
        and step.is_for(ctx, job)
    )
    if not is_wanted:
        if job.status is JobStatus.PENDING:
            lifecycle.bury(job, Cancellation.NOT_NEEDED, ctx.now)
        if run.status in ENDED:
            compensation.advance(ctx)
    elif job.status is JobStatus.BURIED:
        _record_caught_failure(ctx)
        run.step_started_at = run.step_started_at or ctx.now
        transitions.fail_for(ctx, StepFailed(job.error_message))
    elif run.status is WorkflowStatus.PAUSED:
        lifecycle.hold(job)
    elif job.status is JobStatus.COMPLETED:
        _apply(ctx, Request.read(output))


def go_on_after(ctx: WorkflowContext, job: JobRecord, request: Request) -> None:
    """Apply the request of a function that went on in memory from this job's result."""
    if (record := ctx.visit_record(job.visit)) and job.finished_at:
        record.finished_at = job.finished_at  # The function has had this as `durable.now()`.
    _apply(ctx, request)


def keep_last_compensations(ctx: WorkflowContext, job: JobRecord, output: str) -> None:
    """Store what the function of an ended run has added after steps that it never went on from."""
    problem, *written = codec.load(output)
    for request in map(Request.read, written):
        request.last_visit = ctx.run.visit if request.last_visit is None else request.last_visit
        _keep_compensations(ctx, request)
    if problem:
        lifecycle.bury(job, f"Its last compensations are not known. {problem}", ctx.now)
        ctx.log(Event.COMPENSATION_FAILED, job.error_message or "", job)


def _apply(ctx: WorkflowContext, request: Request) -> None:
    run = ctx.run
    if request.patches:
        ctx.memo.patches = request.patches
    if request.failed_visit is not None and request.failed_visit in ctx.memo.logged_failures:
        ctx.memo.logged_failures.remove(request.failed_visit)  # A retry may fail in another way.
        ctx.failure_is_logged = True
    if request.failed_visit == run.visit and isinstance(step := ctx.step, Failed):
        transitions.stop(ctx, step.error)
        _keep_compensations(ctx, request)
        compensation.begin(ctx)
        return
    if ctx.memo.awaited_step:
        _record_caught_failure(ctx)
    _keep_compensations(ctx, request)
    run.step_started_at = ctx.now
    try:
        ctx.rows.check_storable(request.value)
        if request.step:
            _start(ctx, request)
        elif request.failed_visit is None:
            _return(ctx, request.value)
        else:
            earlier = ctx.visit_record(request.failed_visit)
            name = earlier.name if earlier else ctx.step_name
            make_current(ctx, FailedEarlier(name, request.failed_visit))
            raise StepFailed(request.value)
    except transitions.Refusal as refusal:
        transitions.fail_for(ctx, refusal)


def _record_caught_failure(ctx: WorkflowContext) -> None:
    if isinstance(failed := ctx.step, Failed):
        make_current(ctx, failed.step)
        child = {"child": ctx.memo.child} if ctx.memo.child else {}
        output = codec.encode({"error": failed.error, **child}, limit=2**20)
        record = transitions.leave_awaited_step(ctx, StepStatus.FAILED, output)
        record.finished_at = datetime.fromisoformat(failed.at)


def _keep_compensations(ctx: WorkflowContext, request: Request) -> None:
    """Store compensations with the step that they follow, so that a replay adds none twice."""
    if not request.compensations:
        return
    undo_state, visit = codec.dump(request.compensations), request.last_visit
    if visit is None:  # They come before any step, so the function's start gets a record.
        ctx.record_visit(StepStatus.COMPLETED, codec.EMPTY, undo_state)
        ctx.run.visit += 1
    elif visit >= ctx.memo.first_own_visit and (record := ctx.visit_record(visit)):
        ctx.amend_visit(record, undo_state=undo_state)


def _start(ctx: WorkflowContext, request: Request) -> None:
    memo, visit = ctx.memo, ctx.run.visit
    if (most := ctx.definition.max_transitions) and visit >= most:
        raise transitions.too_many_steps(most)
    if visit >= MAX_STEPS:
        raise OverBudget(
            f"A durable function can take {MAX_STEPS:,} steps. Gather its calls, or have a job "
            "dispatch a new run to go on from here"
        )
    if not isinstance(step := read_step(request.step), Awaited):
        raise Mismatch(f"This version of queuety cannot start the step {request.step}.")
    memo.awaited_step, memo.signature = request.step, request.signature
    memo.location = request.location
    if failed := _visit_being_retried(ctx, request):
        output = step.restart(ctx, request.value, failed)
    else:
        output = step.start(ctx, request.value)
    if output is not None:
        transitions.leave_step(ctx, output)
        transitions.proceed(ctx)


def _visit_being_retried(ctx: WorkflowContext, request: Request) -> StepRecord | None:
    """Return the failed visit that a retry went back to, if the function asks for it unchanged."""
    if (visit := ctx.memo.retried_visit) is None:
        return None
    ctx.memo.retried_visit, record = None, ctx.visit_record(visit)
    if not record or visit < max(ctx.memo.first_own_visit, ctx.memo.imported_at_visit):
        return None
    recorded = Signature(*codec.decode(record.encoded_output)[SIGNATURE])
    return record if recorded[:-1] == Signature.read(request.signature)[:-1] else None


def _return(ctx: WorkflowContext, value: str) -> None:
    ctx.set_state(transitions.state_after(ctx, codec.under("result", value)))
    ctx.run.step_started_at = None
    transitions.continue_from(ctx, len(ctx.definition.steps))
