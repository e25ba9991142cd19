"""A workflow's steps and hooks, as they are stored. A run keeps the one that it started with."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, ClassVar

from queuety.exceptions import Mismatch
from queuety.jobs import limits
from queuety.jobs.options import read_options
from queuety.workflows.engine_state import EngineState

if TYPE_CHECKING:
    from queuety.workflows.steps.base import Step


@dataclass(frozen=True)
class DefinitionNode:
    """A piece of a definition. It is stored under its `kind`, which must therefore never change."""

    kind: ClassVar[str]
    kinds: ClassVar[dict[str, type["DefinitionNode"]]] = {}

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            DefinitionNode.kinds[cls.kind] = cls


@dataclass(frozen=True)
class JobSpec(DefinitionNode):
    """A handler, and how its jobs are run."""

    kind = "task"
    handler: str
    #: The handler's parameters, or None for a job function, which has its own signature.
    parameters: Sequence[str] | None
    options: str
    queue: str = ""
    priority: int = 0
    #: The key of the state under which a job function's arguments are.
    call: str | None = None
    #: For a job that a durable function awaits, the seconds to wait first or the time to start.
    delay: float | None = None
    run_at: str | None = None

    @cached_property
    def limits(self) -> str | None:
        """The job's limits, or None if they need the user's code. A worker then fills them in."""
        options = read_options(self.options)
        is_known = options.given is None and all(map(limits.has_fixed_key, options.rules.values()))
        return limits.write(self.handler, options.rules, str) if is_known else None


@dataclass(frozen=True)
class SlaSpec(DefinitionNode):
    """An SLA, with all that the engine needs to keep its clock and to call its hooks."""

    kind = "sla"
    name: str
    seconds: float
    calendar: str | None = None
    warn_at: float | None = None
    hooks: Mapping[str, JobSpec] | None = None

    @cached_property
    def written(self) -> str:
        return write_node(self)


@dataclass(frozen=True)
class Definition(DefinitionNode):
    kind = "workflow"
    name: str
    steps: Sequence["Step"] = ()
    hooks: Mapping[str, JobSpec] | None = None
    version: str | None = None
    deadline: float | None = None
    even_while_waiting: bool = False
    soft_deadline: float | None = None
    deadline_calendar: str | None = None
    soft_deadline_calendar: str | None = None
    slas: Sequence[SlaSpec] | None = None
    compensate_on_failure: bool = False
    max_transitions: int | None = None
    max_for_each_items: int | None = None
    max_state_bytes: int | None = None
    max_started_workflows: int | None = None
    prune_state_after: int | None = None

    #: Why this version cannot run it. It is None unless a part could not be read.
    problem: ClassVar[str | None] = None

    @cached_property
    def content(self) -> str:
        return write_node(self)

    @cached_property
    def digest(self) -> str:
        return digest_of_content(self.content)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {step.name: index for index, step in enumerate(self.steps)}

    @cached_property
    def function(self) -> JobSpec | None:
        """The durable function that decides the steps, if this is the definition of one."""
        return self.steps[0].function if self.steps else None

    # A durable function chooses its steps as it runs, so it may do whatever a step can do.

    @property
    def total_steps(self) -> int | None:
        """The number of its steps, or None if that is not known ahead."""
        return None if self.function else len(self.steps)

    @cached_property
    def has_compensations(self) -> bool:
        return bool(self.function) or any(step.compensation for step in self.steps)

    @cached_property
    def may_fan_out(self) -> bool:
        return bool(self.function) or any(step.fans_out for step in self.steps)

    @cached_property
    def may_take_answers(self) -> bool:
        return bool(self.function) or any(step.takes_answers for step in self.steps)

    @cached_property
    def starts_workflows(self) -> bool:
        return any(step.starts_workflows for step in self.steps)

    @property
    def calls_job_functions(self) -> bool:
        return not self.function and any(task.parameters is None for task in tasks_in(self))

    def hook(self, role: str) -> JobSpec | None:
        return self.hooks.get(role) if self.hooks else None

    def step_at(self, index: int) -> "Step | None":
        """Return None past the last step, and for the visit to a step that an upgrade removed."""
        return self.steps[index] if 0 <= index < len(self.steps) else None

    def current_step(self, index: int, memo: str | None) -> "Step | None":
        """Return the step of a run that has this `step_index` and `memo`."""
        step = self.step_at(index)
        with suppress(Mismatch):
            return step and step.current(EngineState.read(memo) if self.function else None)
        return step

    @staticmethod
    def read(content: str) -> "Definition":
        definition: Definition = read_node(content)
        return definition


def digest_of_content(content: str) -> str:
    return blake2b(content.encode(), digest_size=16).hexdigest()


def tasks_in(value: object) -> Iterator[JobSpec]:
    """Yield every job spec in a node, or in a list or a dict of nodes."""
    if isinstance(value, JobSpec):
        yield value
    elif isinstance(value, DefinitionNode):
        yield from tasks_in([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tasks_in(each)


def write_node(part: DefinitionNode) -> str:
    return json.dumps(part, default=_written, separators=(",", ":"), sort_keys=True)


def read_node(content: str) -> Any:
    return json.loads(content, object_hook=_read)


def _written(part: DefinitionNode) -> dict[str, Any]:
    """Return a node as JSON's types. Defaults are left out, so a new field changes no digest."""
    values = {field: getattr(part, field.name) for field in fields(part)}
    return {"kind": part.kind} | {
        f.name: value for f, value in values.items() if value != f.default
    }


def _read(stored: dict[str, Any]) -> Any:
    if (kind := stored.pop("kind", None)) is None:
        return stored
    if kind not in DefinitionNode.kinds:
        raise ValueError(f"There is no kind of step called {kind!r}")
    return DefinitionNode.kinds[kind](**stored)
