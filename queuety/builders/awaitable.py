"""What a durable function can await, and what it knows while it runs."""

import inspect
import secrets
import sys
import traceback
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from random import Random
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from queuety import codec
from queuety.exceptions import InvalidContext
from queuety.jobs import tenants
from queuety.jobs.large_values import LargeValue

if TYPE_CHECKING:  # The default lets users write `JobCall` with no parameter.
    import typing_extensions

    T_co = typing_extensions.TypeVar("T_co", covariant=True, default=Any)
else:
    T_co = TypeVar("T_co", covariant=True)

#: A function that swallows this many attempts to stop it is left to the garbage collector.
_MAX_EXITS = 100
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_GENERATOR


class Mistake(BaseException):
    """Stops a function that has broken a rule. `except Exception` does not catch it."""


@dataclass(eq=False, slots=True)
class Undos:
    """The compensations that a function has added after one step, and that are stored with it.

    One that is released is stored without arguments, so that the others keep their places.
    """

    #: It is None before the first step.
    visit: int | None
    members: list["Compensation"] = field(default_factory=list)
    #: Those from this index on were added as the function unwound, and are stored with a mark.
    unwinds_from: int = sys.maxsize


class Compensation:
    """A compensation that `durable.compensate` has added."""

    def __init__(self, call: "Awaitable[Any]", undos: Undos) -> None:
        self._call, self._undos, self._is_released = call, undos, False
        undos.members.append(self)

    def release(self) -> None:
        """Drop the compensation, because the work that it covers is safe. It will never run."""
        scope = current_scope("Releasing a compensation")
        if not (self._is_released or self._undos in scope.released):
            scope.released.append(self._undos)
        self._is_released = True


class Scope:
    """The state of one durable function in memory, apart from its own variables."""

    def __init__(self, now: datetime, call_anew: Callable[..., "Awaitable[Any]"]) -> None:
        self.now = now
        #: The `call` of the run's own workflow, which checks the arguments of `continue_as_new`.
        self.call_anew = call_anew
        #: The encoded values that `set_state` has been given since the latest request.
        self.state = codec.EMPTY
        #: The latest large value that it has passed to a job, or else its input's largest part.
        self.large_value: LargeValue | None = None
        #: Whether the history has a step after this point.
        self.is_replaying = False
        #: Whether `is_replaying()` stays true past the end of the history, as in a trial replay.
        self.is_silent = False
        #: Whether a result waits to be recorded, so that a slow function must be stopped early.
        self.must_be_quick = False
        self.patches: dict[str, bool] = {}
        #: The compensations added since the latest step, and the groups that have lost one since.
        self.undos = Undos(None)
        self.released: list[Undos] = []
        #: The calls of SLAs since the latest step, and the exceptions that made some, by index.
        self.sla_calls: list[Any] = []
        self.sla_errors: dict[int, object] = {}
        self.seed = self._salt = ""
        self._generators: dict[str, Random] = {}
        #: The file and line of its latest `await`.
        self.location = ""
        #: The callers of that `await`, and the exception being handled. Only unwinding notes them.
        self.stack: list[tuple[CodeType, int]] | None = None
        self.handled: BaseException | None = None
        #: The first rule that the function has broken. It fails the run even if it was caught.
        self.mistake: Mistake | None = None
        self.is_dropped = False
        self._exits = 0
        self._unused: dict[int, tuple[object, str, int]] = {}

    def generator(self, purpose: str) -> Random:
        """Return a source of random values. Each purpose has one, so that using another is safe."""
        if purpose not in self._generators:
            self.seed = self.seed or secrets.token_hex(16)
            self._generators[purpose] = Random(f"{purpose}:{self.seed}:{self._salt}")
        return self._generators[purpose]

    def restart(self, at: datetime, salt: str) -> None:
        """Go on from a retry, a rewind or a fork: at its time, and with other random values."""
        self.now, self._salt = max(self.now, at), salt
        for purpose, generator in self._generators.items():
            generator.seed(f"{purpose}:{self.seed}:{salt}")

    def note_await(self, frame: FrameType) -> None:
        self.location = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if self.stack is not None:
            callers = traceback.walk_stack(frame)
            own = takewhile(lambda each: each[0].f_code.co_flags & _ASYNC, callers)
            self.stack, self.handled = [(each.f_code, line) for each, line in own], sys.exception()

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
    _kind: str

    def __post_init__(self) -> None:
        if scope := running_scope.get():
            # The function may change the arguments before it awaits, so they are encoded now.
            vars(self)["_encoded"] = self._arguments()
            scope.track(self, 4)  # The user's code is four frames up, past `call` and `__init__`.

    @cached_property
    def _encoded(self) -> str:
        return self._arguments()

    @property
    def _shape(self) -> str:
        """The `shape` of its `Signature`."""
        return ""

    @property
    def _said(self) -> str:
        """All that the request says besides its names. A replay must say the same."""
        return self._encoded

    def __await__(self) -> Generator[Any, Any, T_co]:
        scope = current_scope("Awaiting a call or a wait")
        scope.exit_if_dropped()
        if tenants.is_in_block():
            scope.refuse(
                "A durable function cannot await inside queuety.tenant() or queuety.subject(), "
                "because every step has those of its run. Dispatch for another from a job."
            )
        scope.use(self)
        scope.note_await(sys._getframe(1))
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
