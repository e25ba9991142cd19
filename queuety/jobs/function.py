"""`@queuety.job`: a function that can also be run by a worker."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property, update_wrapper
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, Unpack, overload
from uuid import UUID

from asgiref.sync import markcoroutinefunction, sync_to_async

from queuety import clock
from queuety.db.records import JobRecord
from queuety.durations import Seconds, span, valid_moment
from queuety.exceptions import InvalidDefinition, InvalidValue
from queuety.jobs import arguments, dispatching, handlers, limits, middleware
from queuety.jobs.options import DEFAULT_QUEUE, StepOptions, Validator, valid_options, write_options
from queuety.text import brief, digest_of
from queuety.twins import async_twin

P = ParamSpec("P")
R = TypeVar("R")

#: The stored options that tell a worker to call a handler as a job function.
AS_FUNCTION = {"takes": "call", "returns": "value"}
_OTHERS_VERBS = ("delay", "delay_on_commit", "apply_async", "enqueue", "defer", "send")


class JobOptions(StepOptions, total=False):
    unique_key: str | int | UUID | Callable[..., object] | None
    delay: Seconds | None
    run_at: datetime | None


@overload
def job(function: Callable[P, R], /) -> "JobFunction[P, R]": ...
@overload
def job(**options: Unpack[JobOptions]) -> Callable[[Callable[P, R]], "JobFunction[P, R]"]: ...
def job(function: Any = None, /, **options: Unpack[JobOptions]) -> Any:
    """Make a module-level function dispatchable. Calling it still runs it inline."""
    declared = valid_options(options, DISPATCH_OPTIONS)
    if "run_at" in declared:
        raise InvalidDefinition("run_at belongs to one dispatch. Pass it to .using().")

    def decorate(function: Callable[P, R]) -> JobFunction[P, R]:
        if not inspect.isfunction(function) or "<" in function.__qualname__:
            raise InvalidDefinition(
                f"{brief(getattr(function, '__qualname__', function))} cannot be a job, because a "
                "worker could not import it. Put @queuety.job on a module-level function."
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidDefinition(f"{function.__name__} is a generator, so it cannot be a job.")
        return JobFunction(function, handlers.declared_options(function) | declared, {})

    return decorate if function is None else decorate(function)


@dataclass(frozen=True)
class JobCall:
    """A job function with its arguments, for a chain, a batch or a schedule."""

    function: "JobFunction[..., Any]"
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def dispatch(self) -> int:
        return self.function.dispatch(*self.args, **self.kwargs)


class JobFunction(Generic[P, R]):
    """`declared` options come from the decorator, and `given` ones from `using`."""

    __name__: str

    def __init__(
        self, function: Callable[P, R], declared: dict[str, Any], given: dict[str, Any]
    ) -> None:
        update_wrapper(self, function)
        if handlers.is_async(function):
            markcoroutinefunction(self)
        self.function, self.declared, self.given = function, declared, given
        self.path = f"{function.__module__}.{function.__qualname__}"
        self.options = declared | given
        handlers.check_options_suit(function, self.options)
        handlers.declare(self, for_steps(declared))

    def __repr__(self) -> str:
        return f"<job {self.path}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    if not TYPE_CHECKING:  # Or a type checker would allow every attribute.

        def __getattr__(self, name: str) -> Any:
            advice = " Call .dispatch(...) to queue it." if name in _OTHERS_VERBS else ""
            raise AttributeError(f"A job has no attribute {name!r}.{advice}", name=name, obj=self)

    def using(self, **options: Unpack[JobOptions]) -> "JobFunction[P, R]":
        """The same job with other options."""
        given = valid_options(options, DISPATCH_OPTIONS)
        if given.get("delay") is not None and given.get("run_at"):
            raise InvalidDefinition("Give delay or run_at, not both.")
        if "delay" in given or "run_at" in given:
            given = {"delay": None, "run_at": None} | given
        return JobFunction(self.function, self.declared, self.given | given)

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> JobCall:
        """Describe a call without dispatching it."""
        arguments.check(self.function, args, kwargs)
        return JobCall(self, args, kwargs)

    def dispatch(self, /, *args: P.args, **kwargs: P.kwargs) -> int:
        """Queue a call and return its id. In a transaction, it exists exactly if that commits."""
        return self._dispatch([self._job(args, kwargs, clock.now(), "the arguments")])[0]

    async def adispatch(self, /, *args: P.args, **kwargs: P.kwargs) -> int:
        return await sync_to_async(self.dispatch)(*args, **kwargs)

    def dispatch_many(self, calls: Iterable[Mapping[str, Any]]) -> list[int]:
        """Queue a call for each dict of keyword arguments, all or none. The ids are in order."""
        if isinstance(calls, Mapping | str | bytes) or not isinstance(calls, Iterable):
            raise InvalidValue(f"dispatch_many takes a list of dicts, not {brief(calls)}.")
        now, jobs = clock.now(), []
        for n, kwargs in enumerate(calls):
            if not isinstance(kwargs, dict):
                raise InvalidValue(f"calls[{n}] must be a dict of arguments, not {brief(kwargs)}.")
            jobs.append(self._job((), kwargs, now, f"calls[{n}]"))
        return self._dispatch(jobs)

    adispatch_many = async_twin(dispatch_many)

    def _dispatch(self, jobs: list[JobRecord]) -> list[int]:
        if context := middleware.captured_context():
            for each in jobs:
                each.context = context
        return dispatching.dispatch(jobs)

    def _job(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], now: datetime, label: str
    ) -> JobRecord:
        arguments.check(self.function, args, kwargs)
        job = dispatching.new_job(*self._columns, now, arguments.write(args, kwargs, label))
        if not self._is_plain:
            self._apply_options(job, lambda f: arguments.key_from(f, self.function, args, kwargs))
        return job

    def _apply_options(self, job: JobRecord, call_key: Callable[[Any], object]) -> None:
        options, rules = self.options, limits.rules_in(self.options)
        job.run_at = options.get("run_at") or job.run_at + (options.get("delay") or timedelta(0))
        job.limits = limits.write(self.path, rules, lambda name: call_key(rules[name]["key"]))
        key = options.get("unique_key")
        if (key := call_key(key) if callable(key) else key) is not None:
            job.unique_digest = digest_of(self.path, limits.as_text(key))

    @cached_property
    def _is_plain(self) -> bool:
        return self.options.keys().isdisjoint((*DISPATCH_OPTIONS, *limits.OPTIONS))

    @cached_property
    def _columns(self) -> tuple[str, str, str, int]:
        options = for_steps(self.options)
        written = write_options(options | AS_FUNCTION)
        return self.path, written, options.get("queue", DEFAULT_QUEUE), options.get("priority", 0)


def for_steps(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in DISPATCH_OPTIONS}


def _unique_key(key: object) -> object:
    if key is None or isinstance(key, str | int | UUID) or callable(key):
        return key
    raise InvalidDefinition(f"unique_key must be a string or a function, not {brief(key)}.")


def _delay(given: Seconds | None) -> timedelta | None:
    if given is not None and (delay := span(given, "delay")) < timedelta(0):
        raise InvalidValue(f"delay must not be negative, and is {delay.total_seconds():g} s.")
    return None if given is None else delay


DISPATCH_OPTIONS: dict[str, Validator] = {
    "unique_key": _unique_key,
    "delay": _delay,
    "run_at": lambda moment: None if moment is None else valid_moment(moment, "run_at"),
}
