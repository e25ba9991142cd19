"""What every builder does with its draft: compiling, registering and dispatching it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Self
from uuid import UUID

from django.db.models import Model
from django.dispatch import Signal

from queuety.builders import compiler, registry
from queuety.builders.awaitable import Awaitable, T_co
from queuety.builders.triggers import Reader, Trigger
from queuety.engine import dispatch, upgrade
from queuety.exceptions import InvalidDefinition, InvalidValue
from queuety.jobs.requests import Request
from queuety.make_async import make_async
from queuety.text import NAME_LENGTH, brief, digest_of
from queuety.validation import at_most, valid_name
from queuety.workflows.definition import Definition, JobSpec, tasks_in
from queuety.workflows.steps.base import END, Step
from queuety.workflows.steps.children import Starter


@dataclass(frozen=True, eq=False, repr=False)
class Dispatchable:
    """A workflow's draft. It is immutable, and only dispatching and upgrading touch a database."""

    #: The draft without its steps.
    _outline: Definition
    _steps: tuple[Step, ...] = ()
    #: Each name that is taken, with the first number to try when another step wants that name.
    _names: dict[str, int] = field(default_factory=lambda: {END: 2})
    _defaults: Mapping[str, Any] = field(default_factory=dict)
    #: Each workflow that it starts, with the name of the step that does so.
    _children: tuple[tuple[str, "Dispatchable"], ...] = ()
    #: How many levels of children are below it.
    _nesting: int = 0

    @property
    def name(self) -> str:
        """The workflow's name."""
        return self._outline.name

    @cached_property
    def draft(self) -> Definition:
        """The definition so far, before defaults and handlers' own options are applied to it."""
        return replace(self._outline, steps=self._steps)

    def __repr__(self) -> str:
        return f"<workflow {self.name}: {', '.join(self.draft.positions)}>"

    def with_step(self, step: Step, name: str | None) -> Self:
        """Append a step of any kind. This is for code that adds a kind of step.

        Without a `name`, the step keeps its own name, with a number if that is taken.
        """
        wanted = unique = step.name if name is None else valid_name(name, "A step's name")
        if name is not None and wanted in self._names:
            raise InvalidDefinition(f"{self.name} already has a step named {wanted!r}.")
        number = self._names.get(wanted, 2)
        while unique in self._names:
            unique, number = f"{wanted[: NAME_LENGTH - 10]}_{number}", number + 1
        steps = (*self._steps, replace(step, name=unique))
        return replace(self, _steps=steps, _names=self._names | {unique: 2, wanted: number})

    @property
    def _last_step(self) -> Step | None:
        return self._steps[-1] if self._steps else None

    def _with_last_step(self, step: Step) -> Self:
        return replace(self, _steps=(*self._steps[:-1], step))

    def _with(self, **changes: Any) -> Self:
        return replace(self, _outline=replace(self._outline, **changes))

    def register(self) -> Self:
        """End the chain, and make the workflow dispatchable by name with `queuety.dispatch`.

        Call it in the `workflows` module of an installed app, which is imported at start-up.
        Another workflow that is registered under the same name raises InvalidDefinition.
        """
        compiler.check_whole(self.draft)
        registry.register(self)
        return self

    def trigger_on(
        self,
        signal: Signal,
        sender: object = None,
        *,
        state: Reader | None = None,
        when: Reader | None = None,
        idempotency_key: Reader | None = None,
        subject: Reader | None = None,
    ) -> Trigger:
        """End the chain, and dispatch the workflow whenever a Django signal is sent.

        Each keyword is a function that gets the signal's arguments that it names. `when` says
        whether to dispatch, and the others return the arguments of `dispatch`. The dispatch is part
        of the sender's transaction. The trigger that is returned has `disconnect()`. The same
        trigger declared twice counts once, but two that differ in anything both dispatch.
        """
        compiler.check_whole(self.draft)
        given = {
            "state": state,
            "when": when,
            "idempotency_key": idempotency_key,
            "subject": subject,
        }
        readers = {name: reader for name, reader in given.items() if reader is not None}
        trigger = Trigger(self, signal, sender, readers)
        trigger.connect()
        return trigger

    def dispatch(
        self,
        state: dict[str, Any] | None = None,
        *,
        deadline: datetime | timedelta | None = None,
        idempotency_key: str | None = None,
        unique_key: str | int | UUID | None = None,
        subject: Model | None = None,
        run_at: datetime | None = None,
    ) -> int:
        """Start a run and return its id. A rollback of your transaction removes the run.

        `deadline` replaces that of `must_complete_within` for this run. If a run of this workflow
        has the `idempotency_key` already, nothing starts and that run's id is returned. So it is
        with `unique_key`, but only until that run completes, fails or is cancelled. `subject` is
        the model instance that the run is about.

        With `run_at`, an aware datetime, the run exists at once and its first step waits for that
        time. Deadlines that are durations then count from `run_at`.

        If another open transaction has the key, the dispatch waits for it, so transactions that
        take keys in different orders can deadlock. On PostgreSQL above READ COMMITTED, a key taken
        after your transaction began raises `InvalidContext`: run the transaction again.
        """
        stored = self._as_stored(state)
        return dispatch.dispatch(
            self._definitions, stored, deadline, idempotency_key, subject, run_at, unique_key
        )

    def find(self, key: str | int | UUID) -> int | None:
        """Return the id of the tenant's latest run with this unique or idempotency key, or None."""
        return dispatch.find(self.name, key)

    def dispatch_many(
        self,
        states: Iterable[dict[str, Any] | None],
        *,
        deadline: datetime | timedelta | None = None,
        run_at: datetime | None = None,
    ) -> list[int]:
        """Start a run for each state, all or none, and return their ids in order.

        `deadline` and `run_at` are as for `dispatch`.
        """
        if isinstance(states, dict | str | bytes) or not isinstance(states, Iterable):
            raise InvalidValue(f"dispatch_many takes a list of states, not {brief(states)}.")
        stored = map(self._as_stored, at_most(states, "dispatch_many"))
        return dispatch.dispatch_many(self._definitions, stored, deadline, run_at)

    def call(self, state: dict[str, Any] | None = None) -> "WorkflowCall[dict[str, Any]]":
        """Describe a run as a child. A durable function awaits it for its final public state."""
        return WorkflowCall(self, state)

    def upgrade(self, id: int) -> None:
        """Move an unfinished run to this version, at its step of the same name.

        If that would not be safe, InvalidTransition says why, and the run is left as it was. If the
        current step has changed, its job is replaced, unless that is running or the step is a
        fan-out. A run that has not started yet begins at the new first step.
        """
        upgrade.upgrade(id, self._definitions, self._replayed(id))

    aupgrade = make_async(upgrade)
    afind = make_async(find)
    adispatch = make_async(dispatch)
    adispatch_many = make_async(dispatch_many)

    def _as_stored(self, state: object) -> object:
        return state

    def _load(self, result: Any) -> Any:
        return result

    def _replayed(self, id: int) -> Request | None:
        return None

    @cached_property
    def _fingerprint(self) -> str:
        """A digest of the draft and its defaults, which is made without importing a handler."""
        children = [child._fingerprint for _, child in self._children]
        return digest_of(self.draft.digest, json.dumps(self._defaults, sort_keys=True), children)

    @property
    def _tasks(self) -> list[JobSpec]:
        """The job specs of this draft and of its children. Listing them imports no handler."""
        below = [task for _, child in self._children for task in child._tasks]
        return [*tasks_in(self.draft), *below]

    @cached_property
    def _definitions(self) -> list[Definition]:
        """This workflow's definition, followed by those of all the workflows that it may start."""
        compiler.check_whole(self.draft)
        children = dict(self._children)
        steps = [
            replace(step, child=children[step.name]._definitions[0].digest)
            if isinstance(step, Starter)
            else step
            for step in self.draft.steps
        ]
        own = compiler.finished(replace(self.draft, steps=steps), self._defaults)
        below = {d.digest: d for child in children.values() for d in child._definitions}
        return [own, *below.values()]


@dataclass(frozen=True, eq=False)
class WorkflowCall(Awaitable[T_co]):
    """A workflow with its state, for a durable function to await or gather."""

    _kind = "workflow"
    builder: Dispatchable
    state: object

    @property
    def _names(self) -> list[str]:
        function = self.builder.draft.function
        return [function.handler if function else self.builder.name]

    def _arguments(self) -> str:
        label = f"the state of {self.builder.name}"
        return dispatch.encode_state(self.builder._as_stored(self.state), label)

    def _load(self, result: Any) -> Any:
        return self.builder._load(result)
