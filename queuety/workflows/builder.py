"""The builder that users chain. It is immutable, and only dispatching touches a database."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import count
from typing import Any, Self, Unpack

from django.db.models import Model

from queuety.durations import Seconds, duration
from queuety.exceptions import HandlerNotFound, InvalidDefinition
from queuety.jobs import handlers
from queuety.jobs.handlers import Handler
from queuety.jobs.options import DEFAULT_QUEUE, StepOptions, valid_options, write_options
from queuety.statuses import Role
from queuety.text import NAME_LENGTH, brief, valid_name
from queuety.twins import async_twin
from queuety.workflows import launching
from queuety.workflows.definition import Definition, Hook
from queuety.workflows.ids import as_workflow_id
from queuety.workflows.steps import Call, Delay, Step, WaitForSignal, WaitForWorkflow

HOOK_TIMEOUT = 600

logger = logging.getLogger("queuety.workflows")


def workflow(name: str) -> "WorkflowBuilder":
    """Begin a workflow's definition."""
    return WorkflowBuilder(valid_name(name, "A workflow's name"))


@dataclass(frozen=True)
class _Draft:
    """A step whose name and options depend on the rest of the chain."""

    step: Step
    named: bool
    options: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class WorkflowBuilder:
    """Each method returns a new builder, so a workflow can be shared and built upon."""

    name: str
    _drafts: tuple[_Draft, ...] = field(default=(), repr=False)
    _defaults: Mapping[str, Any] = field(default_factory=dict, repr=False)
    _hooks: Mapping[Role, Hook] = field(default_factory=dict, repr=False)
    _deadlines: Mapping[str, Any] = field(default_factory=dict, repr=False)
    _compiled: list[Definition] = field(default_factory=list, init=False, repr=False)

    # Steps

    def then(
        self, handler: Handler, name: str | None = None, **options: Unpack[StepOptions]
    ) -> Self:
        """Run a handler. The dict that it returns is merged into the state."""
        path, given = handlers.path_of(handler), valid_options(options)
        if not isinstance(handler, str):
            handlers.check_options_suit(handler, handlers.declared_options(handler) | given)
        default_name = path.rpartition(".")[2][: NAME_LENGTH - 10]
        return self._append(Call(default_name, path, DEFAULT_QUEUE, 0, ""), name, given)

    def delay(
        self,
        seconds: Seconds = 0,
        minutes: float = 0,
        hours: float = 0,
        days: float = 0,
        *,
        name: str | None = None,
    ) -> Self:
        """Sleep durably, holding no thread. The time counts towards the deadline."""
        length = duration(seconds, minutes, hours, days)
        return self._append(Delay(Delay.kind, length.total_seconds()), name)

    def wait_for_signal(self, name: str, result_key: str | None = None) -> Self:
        """Park until `queuety.signal(id, name, data)`, which may also come early."""
        signal = valid_name(name, "A signal's name")
        return self._append(WaitForSignal(signal, signal, _valid_key(result_key)), None)

    def wait_for_workflow(
        self, id_or_state_key: int | str, result_key: str | None = None, *, name: str | None = None
    ) -> Self:
        """Park until another workflow completes, and take its public state."""
        target = id_or_state_key
        if not (target if isinstance(target, str) else as_workflow_id(target)):
            raise InvalidDefinition(
                f"wait_for_workflow takes an id or a key of the state, not {brief(target)}."
            )
        step = WaitForWorkflow(WaitForWorkflow.kind, target, _valid_key(result_key))
        return self._append(step, name)

    def _append(
        self, step: Step, name: str | None, options: Mapping[str, Any] | None = None
    ) -> Self:
        if name is not None:
            step = replace(step, name=valid_name(name, "A step's name"))
            if any(draft.named and draft.step.name == name for draft in self._drafts):
                raise InvalidDefinition(f"{self.name} already has a step named {name!r}.")
        return replace(self, _drafts=(*self._drafts, _Draft(step, name is not None, options or {})))

    # Defaults for every step

    def on_queue(self, queue: str) -> Self:
        return self._default(queue=queue)

    def with_priority(self, priority: int) -> Self:
        return self._default(priority=priority)

    def max_attempts(self, attempts: int) -> Self:
        return self._default(max_attempts=attempts)

    def _default(self, **option: object) -> Self:
        return replace(self, _defaults={**self._defaults, **valid_options(option)})

    # Deadlines

    def must_complete_within(
        self,
        seconds: Seconds = 0,
        minutes: float = 0,
        hours: float = 0,
        days: float = 0,
        *,
        even_while_waiting: bool = False,
    ) -> Self:
        """Fail the workflow if it is still running this long after its dispatch."""
        if not isinstance(even_while_waiting, bool):
            raise InvalidDefinition("even_while_waiting must be True or False.")
        length = duration(seconds, minutes, hours, days).total_seconds()
        hard = {"deadline": length, "even_while_waiting": even_while_waiting}
        return replace(self, _deadlines={**self._deadlines, **hard})

    def should_complete_within(
        self, seconds: Seconds = 0, minutes: float = 0, hours: float = 0, days: float = 0
    ) -> Self:
        """Log the workflow as overdue after this long, and let it carry on."""
        length = duration(seconds, minutes, hours, days).total_seconds()
        return replace(self, _deadlines={**self._deadlines, "soft_deadline": length})

    def on_deadline(self, handler: Handler, timeout: Seconds | None = HOOK_TIMEOUT) -> Self:
        """Call a handler with the public state, once for each expiry."""
        return self._hook(Role.ON_DEADLINE, handler, timeout)

    def on_overdue(self, handler: Handler, timeout: Seconds | None = HOOK_TIMEOUT) -> Self:
        """Call a handler with the public state when the soft deadline passes."""
        return self._hook(Role.ON_OVERDUE, handler, timeout)

    def _hook(self, role: Role, handler: Handler, timeout: Seconds | None) -> Self:
        options = valid_options({"timeout": timeout, "backoff": 0, "atomic": False})
        hook = Hook(handlers.path_of(handler), write_options(options))
        return replace(self, _hooks={**self._hooks, role: hook})

    # Dispatching

    def dispatch(
        self,
        state: dict[str, Any] | None = None,
        *,
        deadline: datetime | timedelta | None = None,
        idempotency_key: str | None = None,
        subject: Model | None = None,
    ) -> int:
        """Start a run and return its id. In a transaction, it exists exactly if that commits."""
        return launching.dispatch(self._definition(), state, deadline, idempotency_key, subject)

    def dispatch_many(
        self,
        states: Iterable[dict[str, Any] | None],
        *,
        deadline: datetime | timedelta | None = None,
    ) -> list[int]:
        """Start a run for each state, all or none, and return their ids in order."""
        return launching.dispatch_many(self._definition(), states, deadline)

    adispatch = async_twin(dispatch)
    adispatch_many = async_twin(dispatch_many)

    def _definition(self) -> Definition:
        if self._compiled:
            return self._compiled[0]
        if not self._drafts:
            raise InvalidDefinition(f"{self.name} has no steps. Add one with .then(handler).")
        if Role.ON_OVERDUE in self._hooks and "soft_deadline" not in self._deadlines:
            raise InvalidDefinition(
                f"{self.name} has on_overdue() but can never be overdue. "
                "Add should_complete_within()."
            )
        for hook in self._hooks.values():
            _import(hook.handler)
        steps = map(self._finish, self._drafts, _unique_names(self._drafts))
        self._compiled.append(Definition(self.name, tuple(steps), self._hooks, **self._deadlines))
        return self._compiled[0]

    def _finish(self, draft: _Draft, name: str) -> Step:
        if not isinstance(draft.step, Call):
            return replace(draft.step, name=name)
        handler = _import(draft.step.handler)
        options = {**self._defaults, **handlers.declared_options(handler), **draft.options}
        handlers.check_options_suit(handler, options)
        queue, priority = options.get("queue", DEFAULT_QUEUE), options.get("priority", 0)
        return Call(name, draft.step.handler, queue, priority, write_options(options))


def _import(path: str) -> object:
    """A handler that this process lacks may still exist on the workers."""
    try:
        handler = handlers.find(path)
    except HandlerNotFound as missing:
        logger.warning("%s It is dispatched without any @queuety.step options.", missing)
        return None
    handlers.check_callable(handler, path)
    return handler


def _unique_names(drafts: tuple[_Draft, ...]) -> list[str]:
    taken = {draft.step.name for draft in drafts if draft.named}
    numbers = {draft.step.name: count(2) for draft in drafts}
    names = []
    for draft in drafts:
        name = draft.step.name
        while not draft.named and name in taken:
            name = f"{draft.step.name[: NAME_LENGTH - 10]}_{next(numbers[draft.step.name])}"
        taken.add(name)
        names.append(name)
    return names


def _valid_key(key: str | None) -> str | None:
    return None if key is None else valid_name(key, "result_key")
