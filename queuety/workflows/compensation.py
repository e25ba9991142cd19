"""What follows a failure or a cancellation: the deadline handler, compensations, then hooks."""

from queuety.db.records import JobRecord
from queuety.exceptions import InvalidTransition
from queuety.jobs import lifecycle
from queuety.statuses import Event, JobStatus, Role, WorkflowStatus
from queuety.validation import no_job
from queuety.workflows import hooks, undo_states
from queuety.workflows.context import WorkflowContext


def begin(ctx: WorkflowContext) -> None:
    definition = ctx.definition
    cancelled = ctx.run.status is WorkflowStatus.CANCELLED
    for hook in (Role.ON_CANCEL if cancelled else Role.ON_FAILURE, Role.ALWAYS):
        if definition.hook(hook):
            ctx.memo.hooks_owed.append(hook)
    if definition.has_compensations and (cancelled or ctx.undoes_its_failure):
        ctx.memo.must_undo = True
    advance(ctx)


def advance(ctx: WorkflowContext) -> None:
    """Queue the next compensation or the final hooks, once the jobs they must follow have ended."""
    if not ctx.run.memo and not ctx.read_memo:
        return
    memo = ctx.memo
    if memo.alerts_running or memo.undo_is_running:
        return
    if memo.must_undo and not memo.undo_is_stuck_at_job:
        unsettled = memo.undone_from_visit is None and (
            memo.child_is_unsettled or ctx.rows.has_step_in_flight(ctx.run)
        )
        if unsettled or _undo_next(ctx):
            return
        memo.must_undo = False
    _queue_hooks(ctx)


def _undo_next(ctx: WorkflowContext) -> bool:
    memo = ctx.memo
    if (step := ctx.definition.step_at(ctx.run.step_index)) and step.unwind(ctx):
        memo.undo_is_running = True
        return True
    if memo.undone_from_visit is None:
        undo_states.record_partial_work(ctx)
    before = ctx.run.visit + 1 if memo.undone_from_visit is None else memo.undone_from_visit
    visit = ctx.last_undoable(before + bool(memo.undos_left))
    if not visit or visit.visit < memo.first_visit:  # Continuing as new has released those.
        return False
    if not (job := ctx.definition.steps[visit.step_index].undo(ctx, visit)):
        return False
    job.role, job.step_name = Role.COMPENSATION, visit.name
    memo.undone_from_visit, memo.undo_is_running = visit.visit, True
    return True


def _queue_hooks(ctx: WorkflowContext) -> None:
    for hook in ctx.memo.hooks_owed:
        ctx.enqueue_hook(Role(hook))
    ctx.memo.hooks_owed = []


def job_ended(ctx: WorkflowContext, job: JobRecord) -> None:
    """Go on after a hook or a compensation has completed or been buried."""
    if job.role is Role.COMPENSATION:
        ctx.memo.undo_is_running = False
        # If a function cannot say what its last compensations are, the known ones still run.
        if job.status is JobStatus.BURIED and not job.is_function:
            ctx.memo.undo_is_stuck_at_job = job.id
    elif job.role is Role.ON_DEADLINE and ctx.run.memo and ctx.memo.alerts_running:
        ctx.memo.alerts_running -= 1
    else:
        return
    advance(ctx)


def has_stopped_working(ctx: WorkflowContext) -> bool:
    """Return whether an ended workflow has no step in flight, and no compensation to come."""
    memo = ctx.memo
    undoing = memo.undo_is_running or (memo.must_undo and not memo.undo_is_stuck_at_job)
    return not (undoing or memo.child_is_unsettled or ctx.rows.has_step_in_flight(ctx.run))


def has_compensated(ctx: WorkflowContext) -> bool:
    return ctx.memo.undone_from_visit is not None


def stop_compensating(ctx: WorkflowContext) -> None:
    """Call off compensation for a retry or a rewind. The failure's hook is still queued."""
    ctx.memo.must_undo = ctx.memo.has_last_undos = ctx.memo.needs_upgrade = False
    ctx.memo.has_raised, ctx.memo.unwinding = False, []
    _queue_hooks(ctx)


def retry_compensation(ctx: WorkflowContext) -> None:
    if not (job_id := ctx.memo.undo_is_stuck_at_job):
        raise InvalidTransition(
            f"Workflow {ctx.run.id}, whose status is {ctx.run.status}, has no buried "
            "compensation to retry."
        )
    retry_job(ctx, job_id)


def retry_job(ctx: WorkflowContext, job_id: int) -> None:
    """Queue a buried hook or compensation again."""
    if not (job := ctx.rows.job(job_id)):
        raise no_job(job_id)
    if job.is_function:
        raise InvalidTransition(
            f"Cannot retry job {job.id}: the compensations that were known have gone on without "
            "it. If its last step needs undoing, or a finally block has not run, do that by hand. "
            "Then dismiss the job."
        )
    # Older versions queued an on_deadline call as a normal job. Convert it unless it is running.
    if job.role is Role.ON_DEADLINE and not job.is_hook and job.worker_id is None:
        hooks.make_call_a_hook(job)
    lifecycle.retry(job, ctx.now)
    if is_compensation := job.role is Role.COMPENSATION:
        ctx.memo.undo_is_stuck_at_job, ctx.memo.undo_is_running = None, True
    ctx.memo.alerts_running += job.role is Role.ON_DEADLINE
    ctx.log(Event.COMPENSATION_RETRIED if is_compensation else Event.JOB_RETRIED, job=job)
