"""The rules for what a durable function asks for: to await a step, to return, or to fail."""

from contextlib import suppress
from datetime import datetime

from queuety import codec
from queuety.db.records import HELPER_ITEM, JobRecord, StepRecord
from queuety.exceptions import Mismatch
from queuety.jobs import large_values, lifecycle
from queuety.jobs.requests import Request
from queuety.statuses import ENDED, Cancellation, Event, JobStatus, Role, StepStatus, WorkflowStatus
from queuety.workflows import compensation, slas, transitions
from queuety.workflows.context import WorkflowContext
from queuety.workflows.definition import read_node
from queuety.workflows.history import Signature, has_signature, signature_in, with_arguments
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
        if output != codec.EMPTY:
            _keep_compensations(ctx, request := Request.read(output))
            _take_time(ctx, request)
            _keep_last_state(ctx, request)
        run.step_started_at = run.step_started_at or ctx.now
        transitions.fail_for(ctx, StepFailed(job.error_message))
    elif run.status is WorkflowStatus.PAUSED:
        lifecycle.hold(job)
    elif job.status is JobStatus.COMPLETED:
        _apply(ctx, Request.read(output))


def go_on_after(ctx: WorkflowContext, request: Request) -> None:
    """Apply the request of a function that went on in memory, unless it has missed a retry."""
    if (restarts := ctx.memo.restarts) and restarts[-1][0] == ctx.run.visit:
        transitions.proceed(ctx)
    else:
        _apply(ctx, request)


def goes_on_unwinding(ctx: WorkflowContext, job: JobRecord, output: str) -> bool:
    """Act on a compensation that has succeeded. Return True if its function awaits another job."""
    if job.item == HELPER_ITEM:
        job.result, ctx.memo.has_last_undos = output, False
        ctx.memo.unwinding.append(job.id)
    if not (job.is_function and ctx.memo.has_last_undos):  # The run may have been retried.
        return False
    problem, *written = codec.load(output)
    request = Request()
    for request in map(Request.read, written):
        request.last_visit = ctx.run.visit if request.last_visit is None else request.last_visit
        _keep_compensations(ctx, request)
    keep_choices(ctx, request)
    _keep_last_state(ctx, request)
    if request.step:
        awaited = ctx.add_job(read_node(request.step), HELPER_ITEM, request.value)
        awaited.role, ctx.memo.undone_from_visit = Role.COMPENSATION, ctx.run.visit + 1
    elif problem:
        lifecycle.bury(job, problem, ctx.now)
        ctx.log(Event.COMPENSATION_FAILED, job.error_message or "", job)
    return bool(request.step)


def keep_choices(ctx: WorkflowContext, request: Request) -> None:
    """Store what later replays must repeat: patches, the seed, and arguments that were accepted."""
    memo = ctx.memo
    if request.patches or request.seed:
        memo.patches = list(dict.fromkeys([*memo.patches, *request.patches]))
        memo.seed = memo.seed or request.seed
    for visit, digest in request.accepted:
        if (record := ctx.visit_record(visit)) and has_signature(record.encoded_output):
            ctx.amend_visit(record, encoded_output=with_arguments(record.encoded_output, digest))
        if visit == ctx.run.visit and memo.signature:
            memo.signature = with_arguments(memo.signature, digest)
    if count := len(request.accepted):
        ctx.log(Event.WORKFLOW_UPGRADED, f"Accepted new arguments for {count:,} of its steps")
    if memo.accepts_before:
        memo.accepts_before = 0


def _apply(ctx: WorkflowContext, request: Request) -> None:
    run = ctx.run
    keep_choices(ctx, request)
    if request.failed_visit is not None and request.failed_visit in ctx.memo.logged_failures:
        ctx.memo.logged_failures.remove(request.failed_visit)  # A retry may fail in another way.
        ctx.failure_is_logged = True
    if request.failed_visit == run.visit and isinstance(step := ctx.step, Failed):
        _take_time(ctx, request)
        _keep_last_state(ctx, request)
        transitions.stop(ctx, step.error)
        ctx.memo.has_raised = True
        _keep_compensations(ctx, request)
        compensation.begin(ctx)
        return
    if ctx.memo.awaited_step:
        _record_caught_failure(ctx)
    _keep_compensations(ctx, request)
    _take_time(ctx, request)
    run.step_started_at = ctx.now
    try:
        ctx.rows.db.check_storable(request.value)
        _keep_state(ctx, request)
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


def _keep_state(ctx: WorkflowContext, request: Request) -> None:
    if request.state == codec.EMPTY:
        return
    # A replay sets the same values again, and those need no second record.
    if (state := transitions.state_after(ctx, request.state)) != ctx.state:
        ctx.set_state(state)
        ctx.memo.set_keys = sorted({*ctx.memo.set_keys, *codec.keys(request.state)})
        ctx.memo.has_set_state = True


def _keep_last_state(ctx: WorkflowContext, request: Request) -> None:
    with suppress(*transitions.Refusal):  # The run is ending already, with an error of its own.
        _keep_state(ctx, request)


def _take_time(ctx: WorkflowContext, request: Request) -> None:
    """Move the run to the function's own time, and make the calls of SLAs that it has made."""
    if request.sla_calls or ctx.run.has_slas:
        slas.apply_functions(ctx, request.sla_calls, request.steps_taken)
    if request.now:
        times = [request.now, *(each[1] for each in ctx.memo.restarts[-1:])]
        ctx.moment = max(map(datetime.fromisoformat, times))


def _record_caught_failure(ctx: WorkflowContext) -> None:
    if isinstance(failed := ctx.step, Failed):
        make_current(ctx, failed.step)
        facts = {"child": ctx.memo.child, "timed_out": failed.timed_out}
        facts = {key: value for key, value in facts.items() if value}
        output = codec.encode({"error": failed.error, **facts}, limit=2**20)
        ctx.moment = datetime.fromisoformat(failed.at)
        transitions.leave_awaited_step(ctx, StepStatus.FAILED, output)


def _keep_compensations(ctx: WorkflowContext, request: Request) -> None:
    """Store compensations with the step that they follow, so that a replay adds none twice."""
    changed, memo = request.released, ctx.memo
    # After a rewind, or a retry of the function itself, the code since the latest step runs anew.
    is_anew = ctx.is_running and memo.restarts and memo.restarts[-1][0] == ctx.run.visit
    if request.compensations and request.last_visit is None:
        # They come before any step, so the function's start gets a record.
        ctx.record_visit(StepStatus.COMPLETED, codec.EMPTY, _stored(request.compensations))
        ctx.run.visit += 1
    elif request.compensations:
        changed = [*changed, [request.last_visit, request.compensations]]
    for visit, calls in changed:
        if visit >= memo.first_own_visit and (record := ctx.visit_record(visit)):
            if record.undo_state and not (is_anew and visit == request.last_visit):
                calls = _as_first_added(codec.load(record.undo_state), list(calls))
            ctx.amend_visit(record, undo_state=_stored(calls))


def _stored(calls: list[list[str]]) -> str | None:
    return codec.dump(calls) if any(call[1] for call in calls) else None


def _as_first_added(stored: list[list[str]], calls: list[list[str]]) -> list[list[str]]:
    """Apply a replay's releases and additions. A deploy may have changed or moved its calls."""
    surplus = sum(not call[2:] for call in calls) - sum(not call[2:] for call in stored)
    for index, old in enumerate(stored):
        alike = (call for call in calls if call[2:] == old[2:])
        new = max(alike, key=lambda c: (c[0] == old[0], bool(surplus) and c == old), default=None)
        if new and (new[0] == old[0] or not surplus):
            calls.remove(new)
            stored[index] = old if old[1] and new[1] else new
    return stored + calls


def _start(ctx: WorkflowContext, request: Request) -> None:
    memo, visit = ctx.memo, ctx.run.visit
    if (most := ctx.definition.max_transitions) and visit >= most:
        raise transitions.too_many_steps(most)
    if visit - memo.first_visit >= MAX_STEPS:
        raise OverBudget(
            f"A durable function can take {MAX_STEPS:,} steps. Gather its calls, or await "
            "durable.continue_as_new() before it has taken that many"
        )
    if not isinstance(step := read_step(request.step), Awaited):
        raise Mismatch(f"This version of queuety cannot start the step {request.step}.")
    memo.awaited_step, memo.signature = request.step, request.signature
    memo.location = request.location
    if step.waits:
        ctx.run.step_started_at = ctx.moment
    if failed := _visit_being_retried(ctx, request):
        output = step.restart(ctx, request.value, failed)
    else:
        output = step.start(ctx, request.value)
    if request.large_value and isinstance(job := ctx.added[-1], JobRecord):
        large_values.store_once(ctx.rows.db, ctx.run, job, request.large_value, memo.large_values)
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
    recorded, asked = signature_in(record.encoded_output), Signature.read(request.signature)
    return record if (*recorded[:3], recorded.digest) == (*asked[:3], asked.digest) else None


def _return(ctx: WorkflowContext, value: str) -> None:
    transitions.merge_output(ctx, codec.under("result", value))
    ctx.run.step_started_at = None
    transitions.continue_from(ctx, len(ctx.definition.steps))
