"""`@durable.workflow`: an `async def` function as a workflow."""

import inspect
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import update_wrapper
from typing import Any, ClassVar, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload
from uuid import UUID

from asgiref.sync import sync_to_async
from django.db.models import Model
from django.dispatch import Signal

from queuety.builders.awaitable import Awaitable
from queuety.builders.dispatchable import WorkflowCall
from queuety.builders.slas import Slas
from queuety.builders.triggers import Reader, Trigger
from queuety.builders.workflows import WorkflowBuilder
from queuety.durations import Seconds
from queuety.exceptions import InvalidDefinition, InvalidValue, Mismatch
from queuety.handlers import arguments, typed
from queuety.handlers.paths import Handler
from queuety.jobs.options import check_option_names
from queuety.jobs.requests import Request
from queuety.make_async import make_async
from queuety.text import brief
from queuety.validation import valid_flag, valid_name
from queuety.workflows.calendars import BusinessHours
from queuety.workflows.definition import Definition, JobSpec
from queuety.workflows.steps.function import Function

P = ParamSpec("P")
R = TypeVar("R")


class WorkflowOptions(TypedDict, total=False):
    """Each is named after the builder's method that it stands for."""

    name: str
    version: str
    must_complete_within: Seconds | Mapping[str, float]
    even_while_waiting: bool
    should_complete_within: Seconds | Mapping[str, float]
    calendar: BusinessHours
    sla: Slas
    on_deadline: Handler
    on_overdue: Handler
    on_at_risk: Handler
    on_failure: Handler
    on_cancel: Handler
    compensate_on_failure: bool
    queue: str
    priority: int
    max_attempts: int
    max_transitions: int
    max_for_each_items: int
    max_state_bytes: int
    max_started_workflows: int


class DispatchOptions(TypedDict, total=False):
    deadline: datetime | timedelta | None
    idempotency_key: str | None
    unique_key: str | int | UUID | None
    subject: Model | None
    run_at: datetime | None


_METHODS = {"queue": "on_queue", "priority": "with_priority", "sla": "with_sla"}


@overload
def workflow(function: Callable[P, Coroutine[Any, Any, R]], /) -> "DurableWorkflow[P, R]": ...
@overload
def workflow(
    **options: Unpack[WorkflowOptions],
) -> Callable[[Callable[P, Coroutine[Any, Any, R]]], "DurableWorkflow[P, R]"]: ...
def workflow(function: Any = None, /, **options: Unpack[WorkflowOptions]) -> Any:
    """Make a module-level `async def` function a workflow, and register it by its name.

    The options are `name`, `queue`, `priority`, `even_while_waiting`, and the builder's methods for
    versions, deadlines, hooks and budgets, such as `must_complete_within` and `on_deadline`.
    `sla` is one SLA or a list. With a `calendar`, the deadlines count working time. Give them as
    the parts of a duration then, as in `must_complete_within={"days": 3}`.
    """
    check_option_names(options, WorkflowOptions.__annotations__)

    def decorate(function: Callable[P, Coroutine[Any, Any, R]]) -> DurableWorkflow[P, R]:
        _check_function(function)
        return DurableWorkflow(function, _builder_for(function, dict(options)).register())

    return decorate if function is None else decorate(function)


def _check_function(function: Any) -> None:
    name = getattr(function, "__qualname__", None)
    if not (name and inspect.iscoroutinefunction(function)) or "<" in name:
        raise InvalidDefinition(
            f"{brief(name or function)} cannot be a durable function. Put @durable.workflow on a "
            "module-level async def, and give its options by keyword."
        )
    if "." in name and next(iter(arguments.parameters_of(function)), "") in ("self", "cls"):
        raise InvalidDefinition(
            f"{name} is a method, and a run cannot store its instance. Put @durable.workflow on a "
            "module-level async def that takes the instance's id, and load the instance in a job."
        )
    for each in arguments.parameters_of(function).values():
        if each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL):
            raise InvalidDefinition(
                f"{name} cannot take {each.name} by position only, because a run's state has its "
                "arguments by name."
            )


def _builder_for(function: Callable[..., Any], options: dict[str, Any]) -> "FunctionBuilder":
    name = valid_name(options.pop("name", function.__name__), "A workflow's name")
    task = JobSpec(f"{function.__module__}.{function.__qualname__}", None, "{}")
    builder = FunctionBuilder(Definition(name), function=function)
    builder = builder.with_step(Function(name, task), None)
    calendar = options.pop("calendar", None)
    for method in ("must_complete_within", "should_complete_within"):
        if (within := options.pop(method, None)) is not None:
            parts = within if isinstance(within, Mapping) else {"seconds": within}
            check_option_names(parts, ("seconds", "minutes", "hours", "days"))
            builder = getattr(builder, method)(**parts, calendar=calendar)
    if calendar and not (builder.draft.deadline or builder.draft.soft_deadline):
        raise InvalidDefinition("calendar= is for deadlines. Give an SLA its calendar in Sla().")
    # This also holds for a deadline that is given at dispatch.
    waits = valid_flag(options.pop("even_while_waiting", False), "even_while_waiting")
    builder = builder._with(even_while_waiting=waits)
    if options.pop("compensate_on_failure", False):
        builder = builder.compensate_on_failure()
    for option, value in options.items():
        builder = getattr(builder, _METHODS.get(option, option))(value)
    return builder


@dataclass(frozen=True, eq=False, repr=False)
class FunctionBuilder(WorkflowBuilder):
    """A function's builder. Whatever dispatches it, its state must be fitting arguments."""

    function: Callable[..., Any] = field(kw_only=True)
    #: Replays a run for an upgrade. That is the worker's code, so the app's `ready` supplies it.
    replay: ClassVar[Callable[[int, Definition], Request | None]]

    def _as_stored(self, state: object) -> object:
        if not isinstance(state := {} if state is None else state, dict):
            raise InvalidValue(f"{self.name} takes a dict of arguments, not {brief(state)}.")
        arguments.check(self.function, (), state)
        # Defaults are stored, so that changing one does not change the runs that are under way.
        every = arguments.parameters_of(self.function).values()
        defaults = {p.name: p.default for p in every if p.default is not p.empty}
        return typed.stored_arguments(self.function, (), defaults | state)[1]

    def _load(self, result: Any) -> Any:
        return typed.loaded_result(self.function, result)

    def _replayed(self, id: int) -> Request | None:
        return FunctionBuilder.replay(id, self._definitions[0])


class DurableWorkflow(Generic[P, R]):
    """A durable function, as `@durable.workflow` returns it.

    Another durable function can await it directly, which runs its steps in the caller's workflow,
    or can await `call(...)`, which runs it as a child.
    """

    __name__: str

    def __init__(
        self, function: Callable[P, Coroutine[Any, Any, R]], builder: FunctionBuilder
    ) -> None:
        update_wrapper(self, function)
        self.function, self._builder = function, builder
        self.name = builder.name
        """The workflow's name."""
        self._given: DispatchOptions = {}

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        return self.function(*args, **kwargs)

    def using(self, **options: Unpack[DispatchOptions]) -> Self:
        """Return the same workflow with some of the options of the builder's `dispatch`."""
        check_option_names(options, DispatchOptions.__annotations__)
        other = copy(self)
        other._given = self._given | options
        return other

    def dispatch(self, /, *args: P.args, **kwargs: P.kwargs) -> int:
        """Start a run and return its id. A rollback of your transaction removes the run."""
        return self._builder.dispatch(self._by_name(args, kwargs), **self._given)

    async def adispatch(self, /, *args: P.args, **kwargs: P.kwargs) -> int:
        """Do what `dispatch` does, from async code."""
        return await sync_to_async(self.dispatch)(*args, **kwargs)

    def dispatch_many(self, calls: Iterable[dict[str, Any]]) -> list[int]:
        """Start a run for each dict of keyword arguments, all or none. The ids are in order."""
        self._refuse_options("dispatch_many()", "idempotency_key", "unique_key", "subject")
        deadline, run_at = self._given.get("deadline"), self._given.get("run_at")
        return self._builder.dispatch_many(calls, deadline=deadline, run_at=run_at)

    def find(self, key: str | int | UUID) -> int | None:
        """Return the id of the tenant's latest run with this unique or idempotency key, or None."""
        return self._builder.find(key)

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[R]:
        """Describe a run as a child. Another durable function awaits it for its result."""
        self._refuse_options("A child", *self._given)
        return WorkflowCall(self._builder, self._by_name(args, kwargs))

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
        """Dispatch it whenever a Django signal is sent. `state` returns its arguments by name."""
        self._refuse_options("A trigger", *self._given)
        return self._builder.trigger_on(
            signal, sender, state=state, when=when, idempotency_key=idempotency_key, subject=subject
        )

    def upgrade(self, id: int) -> None:
        """Give an unfinished run this version's path, hooks and budgets.

        The arguments that this code gives to the run's recorded steps are accepted in place of the
        old ones. No step runs again. If the code asks for other steps, raise InvalidTransition.
        """
        self._builder.upgrade(id)

    afind = make_async(find)
    aupgrade = make_async(upgrade)
    adispatch_many = make_async(dispatch_many)

    def _refuse_options(self, what: str, *names: str) -> None:
        if refused := [name for name in names if self._given.get(name) is not None]:
            raise InvalidValue(f"{what} cannot use the {refused[0]} given to .using().")

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        arguments.check(self.function, args, kwargs)
        return dict(zip(arguments.parameters_of(self.function), args, strict=False), **kwargs)

    def _arguments_in(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return what to call the function with. A builder gives its child the whole state."""
        known = arguments.parameters_of(self.function)
        takes_all = any(each.kind is each.VAR_KEYWORD for each in known.values())
        given = {name: value for name, value in state.items() if takes_all or name in known}
        try:
            arguments.check(self.function, (), given)
        except InvalidValue as refusal:
            raise Mismatch(str(refusal)) from None
        return typed.loaded_arguments(self.function, (), given)[1]
