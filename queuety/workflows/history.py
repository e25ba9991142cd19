"""Earlier states, derived from what each visit to a step returned."""

from dataclasses import dataclass

from queuety import codec
from queuety.db import database, runs
from queuety.db.records import StepRecord
from queuety.db.tables import SLIM_RUNS
from queuety.exceptions import InvalidValue
from queuety.ids import as_id, no_workflow
from queuety.statuses import StepStatus
from queuety.text import brief
from queuety.twins import async_twin
from queuety.workflows.definition import Definition
from queuety.workflows.store import definition_of

_PASSED = (StepStatus.COMPLETED, StepStatus.SKIPPED)


@dataclass(frozen=True, slots=True)
class Moment:
    """How a workflow stood just after one visit."""

    visit: StepRecord
    state: codec.State
    #: What `prune_state_after` remembered then.
    recent_keys: list[list[str]]


def workflow_state_at(id: int, step: str | int) -> codec.State:
    """The public state after the latest visit to a step, which is given by name or index."""
    db = database()
    for run in db.get(SLIM_RUNS, [as_id(id) or 0]):
        definition = definition_of(db, run.definition_digest)
        history = runs.first_state(db, run.id), runs.visits(db, run.id)
        return codec.public(moment_after(definition, *history, step).state)
    raise no_workflow(id)


def moment_after(
    definition: Definition, first_state: str, visits: list[StepRecord], step: object
) -> Moment:
    index = step_index(definition, step)
    passed = [visit for visit in visits if visit.status in _PASSED]
    if not (last := next((v for v in reversed(passed) if v.step_index == index), None)):
        raise InvalidValue(f"The workflow has not got past {definition.steps[index].name!r}.")
    state, recent = codec.decode(first_state), list[list[str]]()
    payload_keys = set(state)
    for visit in (each for each in passed if each.visit <= last.visit):
        state.update(output := codec.decode(visit.encoded_output))
        produced = (
            visit.status is StepStatus.COMPLETED and definition.steps[visit.step_index].produces
        )
        if produced and (window := definition.prune_state_after):
            recent = [*recent, list(output)][-window:]
            kept = payload_keys.union(*recent)
            state = {key: value for key, value in state.items() if key in kept}
    return Moment(last, state, recent)


def step_index(definition: Definition, step: object) -> int:
    if isinstance(step, str) and step in definition.positions:
        return definition.positions[step]
    if isinstance(step, str) and step.isdecimal() and len(step) < 10:
        step = int(step)
    if type(step) is int and 0 <= step < len(definition.steps):
        return step
    raise InvalidValue(
        f"{definition.name} has no step {brief(step)}. It has {', '.join(definition.positions)}."
    )


aworkflow_state_at = async_twin(workflow_state_at)
