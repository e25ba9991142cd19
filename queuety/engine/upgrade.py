"""Moving a run to another version of its workflow. Steps are matched by name."""

from collections.abc import Sequence
from dataclasses import replace

from queuety import codec
from queuety.db import catalogue, database
from queuety.db.records import HELPER_ITEM, StepRecord
from queuety.db.tables import STEPS
from queuety.engine.unit_of_work import apply
from queuety.exceptions import InvalidTransition
from queuety.jobs.requests import Request
from queuety.statuses import ENDED, FINAL, Cancellation, Event, JobStatus, StepStatus
from queuety.workflows import compensation, functions, slas, start_times, transitions
from queuety.workflows.commands import refuse_if
from queuety.workflows.context import WorkflowContext
from queuety.workflows.definition import Definition, write_node
from queuety.workflows.steps.base import Step, Undecided
from queuety.workflows.steps.function import RunsFunction, bury_function_jobs

#: The `step_index` of a visit to a step that the workflow no longer has.
REMOVED = -1


def upgrade(
    workflow_id: object, definitions: Sequence[Definition], replayed: Request | None
) -> None:
    """Move a run to the first definition. The others are those of its children.

    For a durable function, `replayed` has the new arguments of its recorded steps.
    """
    db = database()

    def move_and_store(ctx: WorkflowContext) -> None:
        refuse_if(ctx, FINAL, "upgrade")
        if ctx.run.definition_digest != definitions[0].digest or (replayed and replayed.accepted):
            for definition in definitions:
                catalogue.renew_definition(db, definition.digest, definition.content)
            if ctx.definition.function or definitions[0].function:
                _move_function(ctx, definitions[0], replayed)
                return
            visits = ctx.rows.visits(ctx.run)
            _check(ctx, definitions[0], visits)
            _renumber(ctx, definitions[0], visits)
            db.save(STEPS, visits)
            _move(ctx, definitions[0])

    apply(workflow_id, move_and_store)


def _refusal(ctx: WorkflowContext, reason: str) -> InvalidTransition:
    return InvalidTransition(f"Cannot upgrade workflow {ctx.run.id}: {reason}")


def _check_same_workflow(ctx: WorkflowContext, new: Definition) -> None:
    ctx.check_readable()
    if (name := ctx.definition.name) != new.name:
        raise _refusal(ctx, f"it is a run of {name!r}, and not of {new.name!r}.")
    if compensation.has_compensated(ctx):
        raise _refusal(ctx, "its compensation has begun. Dispatch it again.")


def _move_function(ctx: WorkflowContext, new: Definition, replayed: Request | None) -> None:
    """Give a durable function's run the new path, hooks and budgets. Its steps are in its code."""
    _check_same_workflow(ctx, new)
    if not (ctx.definition.function and new.function and replayed):
        raise _refusal(ctx, "a run cannot move between a builder and a durable function.")
    if new.digest != ctx.run.definition_digest:
        _switch_to(ctx, new)
    functions.keep_choices(ctx, replayed)
    if isinstance(ctx.step, RunsFunction):
        bury_function_jobs(ctx, Cancellation.WORKFLOW_UPGRADED)
        transitions.wake(ctx)


def _step_to_be_at(ctx: WorkflowContext, new: Definition) -> str:
    """Return the name of the run's step. A run that has yet to start takes every new step."""
    return new.steps[0].name if start_times.pending_run_at(ctx.run.memo, ctx.now) else ctx.step_name


def _check(ctx: WorkflowContext, new: Definition, visits: list[StepRecord]) -> None:
    _check_same_workflow(ctx, new)
    if (name := _step_to_be_at(ctx, new)) not in new.positions:
        raise _refusal(
            ctx,
            f"it is at {name!r}, and the new version has no step of that name. Pass "
            f"name={name!r} to the step that replaces it, or let the run go on first.",
        )
    for visit in visits:
        step = new.step_at(new.positions.get(visit.name, REMOVED))
        if visit.undo_state and not (step and step.compensation):
            raise _refusal(
                ctx,
                f"it has done {visit.name!r}, which the new version could not undo. Keep that "
                "step and its compensation until such runs have ended.",
            )


def _renumber(ctx: WorkflowContext, new: Definition, visits: list[StepRecord]) -> None:
    """Give the history, and the counts of loops, the indexes of the new version."""
    old = ctx.definition
    moved = {n: new.positions.get(step.name, REMOVED) for n, step in enumerate(old.steps)}
    moved[len(old.steps)] = len(new.steps)
    for visit in visits:
        visit.step_index = new.positions.get(visit.name, REMOVED)
        if visit.status is StepStatus.REWOUND:
            mark = codec.decode(visit.encoded_output)
            left_index = moved.get(mark["left_index"], REMOVED)
            visit.encoded_output = codec.encode(mark | {"left_index": left_index})
    loops = {
        tuple(moved[int(end)] for end in loop.split(":")): rounds
        for loop, rounds in ctx.memo.rounds.items()
    }
    ctx.memo.rounds = {f"{a}:{b}": n for (a, b), n in loops.items() if REMOVED not in (a, b)}


def _move(ctx: WorkflowContext, new: Definition) -> None:
    run, old, index = ctx.run, ctx.definition, new.positions[_step_to_be_at(ctx, new)]
    step = old.steps[run.step_index]
    has_changed = run.step_started_at and _work_of(step) != _work_of(new.steps[index])
    if has_changed:
        is_decided = not isinstance(ctx.step, Undecided)
        _prepare_changed_step(ctx, step, new.steps[index])
        if is_decided and run.step_started_at:  # A new condition cannot skip a step under way.
            ctx.memo.condition_held_at_visit = run.visit
    if run.step_started_at and not isinstance(ctx.step, Undecided):
        slas.replace_step(ctx, step, new.steps[index])
    if new.prune_state_after is not None and old.prune_state_after is None:
        ctx.memo.payload_keys = codec.keys(ctx.state)
    run.step_index = index
    _switch_to(ctx, new)
    if has_changed:
        transitions.wake(ctx)


def _prepare_changed_step(ctx: WorkflowContext, step: Step, new_step: Step) -> None:
    """Handle a current step that has changed: keep a wait or child, restart a call, or raise."""
    run, is_undecided = ctx.run, isinstance(ctx.step, Undecided)
    later = "Upgrade it when it has left that step."
    if step.kind != new_step.kind:
        raise _refusal(ctx, f"{step.name!r} is under way, and is another kind of step. {later}")
    jobs = ctx.unfinished_jobs()
    record = ctx.visit_record(run.visit)
    has_succeeded = bool(record and record.status is StepStatus.LATE)
    has_work = is_undecided or jobs or ctx.join or ctx.rows.results(run).keys() - {HELPER_ITEM}
    if has_succeeded or not has_work:
        return
    if any(job.status is JobStatus.PROCESSING or job.worker_id or job.result for job in jobs):
        raise _refusal(ctx, f"the old handler of {step.name!r} has started. {later}")
    if not (step.is_one_call or is_undecided):
        raise _refusal(ctx, f"{step.name!r} is under way, and has changed. {later}")
    status = None if run.status in ENDED else StepStatus.CANCELLED
    transitions.abandon_step(ctx, status, Cancellation.WORKFLOW_UPGRADED)
    run.visit += 1
    run.step_started_at = None


def _work_of(step: Step) -> str:
    return write_node(replace(step, compensation=None, timed_by=(), pauses=()))


def _switch_to(ctx: WorkflowContext, new: Definition) -> None:
    before, after = (each.version or each.digest[:8] for each in (ctx.definition, new))
    ctx.definition, ctx.run.definition_digest = new, new.digest
    ctx.log(Event.WORKFLOW_UPGRADED, f"From {before} to {after}")
