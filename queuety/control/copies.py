"""Running a workflow again from an earlier point: in place, or as a copy."""

from dataclasses import replace
from datetime import timedelta

from queuety import codec
from queuety.control import history
from queuety.db import database, workflows
from queuety.db.records import UNSAVED, EventRecord
from queuety.db.tables import EVENTS, STEPS
from queuety.durations import Seconds, positive
from queuety.engine import dispatch, launch
from queuety.engine.launch import Launched, Origin
from queuety.engine.unit_of_work import apply, start_runs
from queuety.exceptions import InvalidTransition
from queuety.jobs import artifacts
from queuety.jobs.tenants import Labels
from queuety.make_async import make_async
from queuety.statuses import Event
from queuety.workflows import commands, compensation, deadlines, start_times
from queuety.workflows.context import WorkflowContext
from queuety.workflows.history import line_to, values_set_by
from queuety.workflows.steps.machine import states_of
from queuety.workflows.transitions import continue_from


def rewind_workflow(id: int, to_step: str | int, extend_deadline: Seconds | None = None) -> None:
    """Restore the state as it was after a step, and run the workflow again from the next step.

    `to_step` is a name or an index. The history is kept, and nothing that steps did is undone. A
    running child is cancelled, and a running step's result is not merged. Consumed signals do not
    come back, loops count their rounds afresh, and budgets keep counting. Compensations still cover
    the rewound visits.
    """
    more = None if extend_deadline is None else positive(extend_deadline, "extend_deadline")

    def rewind(ctx: WorkflowContext) -> None:
        commands.rewind(ctx, checkpoint := history.checkpoint_after(database(), ctx.run, to_step))
        if more:  # A late run would expire as it moves, so it gets the time first.
            deadlines.extend(ctx, more)
        continue_from(ctx, checkpoint.next_index)

    apply(id, rewind)


def fork_workflow(
    id: int, from_step: str | int | None = None, state: codec.State | None = None
) -> int:
    """Start an independent copy of a workflow, and return the copy's id.

    The copy starts after `from_step`, a name or an index, or else at the step that the original is
    at. `state` is merged into the copy's state. Its history starts empty, artifacts are copied, and
    unread signals stay with the original. A fork is refused if it would run nothing, or would start
    after a compensated step.
    """
    more = dispatch.encode_state(state, "the state")

    def fork(ctx: WorkflowContext) -> Launched:
        ctx.check_readable()
        db, run = database(), ctx.run
        copied, index, last_visit = ctx.state, run.step_index, run.visit - 1
        if from_step is not None:
            checkpoint = history.checkpoint_after(db, run, from_step)
            copied, index = codec.encode(checkpoint.state), checkpoint.next_index
            last_visit = checkpoint.visit.visit
        if ctx.memo.has_set_state:
            copied = codec.encode(history.state_to_copy(db, run))
        _check_not_undone(ctx, last_visit)
        if index == len(ctx.definition.steps):
            if not states_of(ctx.definition):
                raise InvalidTransition(
                    f"Cannot fork workflow {run.id} from its end: the copy would run nothing. "
                    "Name an earlier step to start after."
                )
            index = workflows.visits(db, run.id)[-1].step_index  # A machine's final state.
        position = ctx.definition.steps[index].position_of_fork(ctx, index, last_visit + 1)
        origin = Origin(
            run.context,
            Labels.of(run),
            position,
            _time_allowed(ctx),
            start_times.run_at_in(run.memo),
            is_fork=True,
        )
        copy = (origin, codec.merge(copied, more))
        launched = start_runs(db, ctx.definition, [copy])
        [copy_id] = launched.ids
        if position.visit:  # It finds its place by replaying the steps before it.
            line = line_to(workflows.visits(db, run.id, ctx.memo.first_visit - 1), last_visit)
            db.insert(
                STEPS,
                [replace(each, id=UNSAVED, workflow_id=copy_id, undo_state=None) for each in line],
            )
            if ctx.memo.has_set_state:
                shown = codec.merge(copy[1], codec.encode(values_set_by(line)))
                apply(copy_id, lambda new: new.set_state(shown))
        ctx.log(Event.WORKFLOW_FORKED, f"To #{copy_id}")
        forked = EventRecord(UNSAVED, copy_id, Event.WORKFLOW_FORKED, "", None, ctx.now)
        forked.message = f"From #{run.id}"
        db.insert(EVENTS, [forked])
        keep_artifacts(copy_id)
        return launched

    with artifacts.copied_from(id) as keep_artifacts:
        launched = apply(id, fork)
    return dispatch.ids_of(launched)[0]


def _check_not_undone(ctx: WorkflowContext, last_visit: int) -> None:
    """Refuse a copy that would rely on work which compensation has undone, or is about to."""
    if ctx.memo.must_undo or compensation.has_compensated(ctx):
        line = line_to(ctx.rows.visits(ctx.run), last_visit)
        has_unwound = len(ctx.memo.unwinding) > 1  # A `finally` block may have undone any step.
        if undone := next((each.name for each in line if each.undo_state or has_unwound), None):
            raise InvalidTransition(
                f"Cannot fork workflow {ctx.run.id} from there: the copy would not run {undone!r}, "
                "which compensation undoes. Fork from before that step, or dispatch it again."
            )


def _time_allowed(ctx: WorkflowContext) -> timedelta | None:
    """Return the time that the run was given, or None to use its definition's deadline."""
    run, seconds = ctx.run, ctx.memo.allowed_seconds
    if seconds is None and run.deadline_at:
        seconds = (run.deadline_at - start_times.start_of(run)).total_seconds()
    start, definition = start_times.start_of(run), ctx.definition
    usual = launch.after(start, definition.deadline, definition.deadline_calendar)
    is_own = seconds and seconds > 0 and start + timedelta(seconds=seconds) != usual
    return timedelta(seconds=seconds) if seconds and is_own else None


arewind_workflow = make_async(rewind_workflow)
afork_workflow = make_async(fork_workflow)
