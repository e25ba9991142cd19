"""Earlier states, derived from what each visit to a step returned."""

from queuety import codec
from queuety.db import Database, database, workflows
from queuety.db.records import UNSAVED, StepRecord, WorkflowRecord
from queuety.db.tables import SLIM_WORKFLOWS
from queuety.engine.definitions import definition_of
from queuety.exceptions import InvalidValue
from queuety.make_async import make_async
from queuety.statuses import StepStatus
from queuety.text import brief
from queuety.workflows.definition import Definition
from queuety.workflows.engine_state import first_visit_in
from queuety.workflows.history import (
    PASSED,
    Checkpoint,
    has_signature,
    line_to,
    state_after_visit,
    values_set_by,
)


def workflow_state_at(id: int, step: str | int) -> codec.State:
    """Return the public state after the latest visit to a step, given by name or index."""
    db = database()
    return codec.public(checkpoint_after(db, workflows.find(db, id, SLIM_WORKFLOWS), step).state)


def checkpoint_after(db: Database, run: WorkflowRecord, step: object) -> Checkpoint:
    definition = definition_of(db, run.definition_digest)
    visits = workflows.visits(db, run.id, (first := first_visit_in(run.memo)) - 1)
    if definition.function:
        visit = _awaited_visit(run, definition.name, [v for v in visits if v.visit >= first], step)
        values = values_set_by(line_to(visits, visit.visit))
        return Checkpoint(visit, state_to_copy(db, run) | values, 0, [])
    index = step_index(definition, step)
    # A visit that a rewind has left behind counts only if none has taken its place.
    candidates = [*reversed(line_to(visits, run.visit)), *reversed(visits)]
    passed = (v for v in candidates if v.step_index == index and v.status in PASSED)
    if not (last := next(passed, None)):
        raise InvalidValue(f"Workflow {run.id} has not got past {definition.steps[index].name!r}.")
    state, recent = state_after_visit(
        definition, workflows.first_state(db, run.id), visits, last.visit
    )
    following = next((each for each in visits if each.visit == last.visit + 1), None)
    next_index = following.step_index if following else run.step_index
    if following and following.status is StepStatus.REWOUND:
        next_index = codec.decode(following.encoded_output)["left_index"]
    if next_index < 0:  # An upgrade has removed the step that came next.
        next_index = index + 1
    return Checkpoint(last, state, next_index, recent)


def state_to_copy(db: Database, run: WorkflowRecord, step: object = None) -> codec.State:
    """Return the state that a fork is dispatched with. For a function, that is its arguments."""
    if definition_of(db, run.definition_digest).function:
        return dict(codec.decode(workflows.input_at(db, run.id, run.visit)))
    return checkpoint_after(db, run, step).state if step else codec.decode(run.whole_state)


def _awaited_visit(
    run: WorkflowRecord, name: str, visits: list[StepRecord], step: object
) -> StepRecord:
    """Find a function's latest step of this name, or its step at this index, or its start."""
    signed = [each for each in visits if has_signature(each.encoded_output)]
    line = line_to(visits, run.visit)
    taken = [each for each in line if has_signature(each.encoded_output)]
    # A visit that a rewind has left behind counts only if none has taken its place.
    by_name = {each.name: each for each in (*signed, *taken) if each.status in PASSED}
    if isinstance(step, str) and step in by_name:
        return by_name[step]
    if (index := _as_index(step)) is not None and index < len(taken):
        return taken[index]
    if step == name:
        if line and line[0] not in taken:  # It holds the compensations that precede any step.
            return line[0]
        at, status = run.created_at, StepStatus.COMPLETED
        return StepRecord(
            UNSAVED, run.id, first_visit_in(run.memo) - 1, 0, name, status, at, at, "{}"
        )
    raise InvalidValue(
        f"Workflow {run.id} has not got past a step {brief(step)}. It has got past "
        f"{', '.join(by_name) or 'none'}, and {name!r} stands for its start."
    )


def _as_index(step: object) -> int | None:
    if isinstance(step, str) and step.isdecimal() and len(step) < 10:
        return int(step)
    return step if type(step) is int and step >= 0 else None


def step_index(definition: Definition, step: object) -> int:
    if isinstance(step, str) and step in definition.positions:
        return definition.positions[step]
    if (index := _as_index(step)) is not None and index < len(definition.steps):
        return index
    shown = brief(step if index is None else index)
    raise InvalidValue(
        f"{definition.name} has no step {shown}. It has {', '.join(definition.positions)}."
    )


aworkflow_state_at = make_async(workflow_state_at)
