"""Moving the clocks of a run that was paused, cancelled or expired before it acted on a result.

The result may have met an SLA in time, but only the run's durable function can say so. A function
has no effects, so a job replays it with that result, and keeps nothing but its calls of SLAs.
"""

from contextlib import suppress
from datetime import datetime

from queuety.db.records import JobRecord
from queuety.exceptions import InvalidState, Mismatch
from queuety.jobs.requests import Request
from queuety.statuses import JobStatus, Role, StepStatus, WorkflowStatus
from queuety.workflows import hooks, slas
from queuety.workflows.context import WorkflowContext
from queuety.workflows.steps.base import StepFailed
from queuety.workflows.steps.function import FunctionInput, add_function_job


def begin(ctx: WorkflowContext) -> None:
    """Look ahead if a run has stopped. A cancelled run's clocks end once that has been done."""
    run = ctx.run
    is_cancelled = run.status is WorkflowStatus.CANCELLED
    if is_cancelled and all(clock.row.ended_at for clock in ctx.clocks.values()):
        return
    if is_cancelled or run.status is WorkflowStatus.PAUSED or run.deadline_exceeded:
        # Whatever these errors have to say is reported when the run itself moves.
        with suppress(Mismatch, StepFailed, InvalidState):
            ctx.check_readable()
            _look(ctx)
    if is_cancelled and not (ctx.read_memo and ctx.memo.is_looking_ahead):
        slas.end_with_run(ctx)


def _look(ctx: WorkflowContext) -> None:
    run, memo = ctx.run, ctx.memo
    result = _waiting_result(ctx) if run.step_started_at else None
    visit = run.visit + bool(result)
    if memo.is_looking_ahead or visit <= max(memo.looked_ahead_to, memo.imported_at_visit):
        return
    if ctx.definition.function and (result or not memo.awaited_step):
        memo.looked_ahead_to, memo.is_looking_ahead = visit, True
        last = result and [memo.signature, result[0], result[1].isoformat()]
        job = add_function_job(ctx)
        job.role = Role.LOOK_AHEAD
        job.arguments = FunctionInput.of(ctx)._replace(failure=last).written()
        hooks.put_in_lane(job)
    elif result:  # A builder's step names its SLAs, so no code has to run.
        memo.looked_ahead_to = visit
        ctx.step.end_clocks(ctx, *result)


def _waiting_result(ctx: WorkflowContext) -> tuple[str, datetime] | None:
    """Return the output with which the current step is going to end, and its time."""
    if (record := ctx.visit_record(ctx.run.visit)) and record.status is StepStatus.LATE:
        return record.encoded_output, record.finished_at
    return ctx.step.peek(ctx) if ctx.run.status is WorkflowStatus.PAUSED else None


def on_job_finished(ctx: WorkflowContext, job: JobRecord, output: str) -> None:
    """Make the calls that the function has reported, unless its run has moved on meanwhile."""
    ctx.memo.is_looking_ahead = False
    if job.visit != ctx.run.visit:
        ctx.memo.looked_ahead_to = 0
    elif job.status is JobStatus.COMPLETED and (request := Request.read(output)).sla_calls:
        slas.apply_functions(ctx, request.sla_calls, request.steps_taken)
