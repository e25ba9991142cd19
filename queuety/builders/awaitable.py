"""What a durable function can await, and what it knows while it runs."""

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, TypeVar

from queuety.exceptions import InvalidContext
from queuety.jobs import tenants

if TYPE_CHECKING:  # The default lets users write `JobCall` with no parameter.
    import typing_extensions

    T_co = typing_extensions.TypeVar("T_co", covariant=True, default=Any)
else:
    T_co = TypeVar("T_co", covariant=True)

#: A function that swallows this many attempts to stop it is left to the garbage collector.
_MAX_EXITS = 100


class Mistake(BaseException):
    """Stops a function that has broken a rule. `except Exception` does not catch it."""


class Scope:
    """The state of one durable function in memory, apart from its own variables."""

    def __init__(self, now: datetime) -> None:
        self.now = now
        #: Whether the history has a step after this point.
        self.is_replaying = False
        self.patches: dict[str, bool] = {}
        #: The calls that `compensate` has added since the latest step.
        self.compensations: list[Awaitable[Any]] = []
        #: The first rule that the function has broken. It fails the run even if it was caught.
        self.mistake: Mistake | None = None
        self.is_dropped = False
        self._exits = 0
        self._unused: dict[int, tuple[object, str, int]] = {}

    def refuse(self, message: str) -> NoReturn:
        self.mistake = self.mistake or Mistake(message)
        raise self.mistake

    def track(self, awaitable: "Awaitable[Any]", frames_up: int) -> None:
        """Make it a mistake to discard this without using it."""
        key, frame = id(awaitable), sys._getframe(frames_up)
        reference = weakref.ref(awaitable, lambda _: self._note_unused(key))
        self._unused[key] = reference, frame.f_code.co_filename, frame.f_lineno

    def use(self, awaitable: "Awaitable[Any]") -> None:
        self._unused.pop(id(awaitable), None)

    def note_all_unused(self) -> None:
        for key in list(self._unused):
            self._note_unused(key)

    def _note_unused(self, key: int) -> None:
        if (found := self._unused.pop(key, None)) and not self.mistake:
            self.mistake = Mistake(
                f"The call or wait at {found[1]}:{found[2]} was never used, so it did not run. "
                "Await it, or pass it to durable.gather() or durable.compensate()."
            )

    def exit_if_dropped(self) -> None:
        """Keep a `finally` block from running a step while its function is being dropped."""
        if self.is_dropped and self._exits < _MAX_EXITS:
            self._exits += 1
            raise GeneratorExit


running_scope: ContextVar[Scope | None] = ContextVar("queuety_function", default=None)


def current_scope(what: str) -> Scope:
    if scope := running_scope.get():
        return scope
    raise InvalidContext(f"{what} works only inside a @durable.workflow function.")


class Awaitable(ABC, Generic[T_co]):
    """One step. Awaiting it hands it to the worker."""

    #: The `kind` of its `Signature`.
    _kind: ClassVar[str]

    def __post_init__(self) -> None:
        if scope := running_scope.get():
            # The function may change the arguments before it awaits, so they are encoded now.
            vars(self)["_encoded"] = self._arguments()
            scope.track(self, 4)  # The user's code is four frames up, past `call` and `__init__`.

    @cached_property
    def _encoded(self) -> str:
        return self._arguments()

    def __await__(self) -> Generator[Any, Any, T_co]:
        scope = current_scope("Awaiting a call or a wait")
        scope.exit_if_dropped()
        if tenants.is_in_block():
            scope.refuse(
                "A durable function cannot await inside queuety.tenant(), because every step has "
                "the tenant of its run. Dispatch for another tenant from a job."
            )
        scope.use(self)
        result: T_co = yield self
        return result

    @property
    @abstractmethod
    def _names(self) -> list[str]:
        """The `names` of its `Signature`."""

    @abstractmethod
    def _arguments(self) -> str:
        """Encode what the step is started with."""

    def _load(self, result: Any) -> Any:
        """Give the step's stored result the type that the function expects."""
        return result
