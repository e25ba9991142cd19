"""`@queuety.job`: a function that can also be run by a worker."""

import inspect
import sys
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property, update_wrapper
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, Unpack, overload
from uuid import UUID

from asgiref.sync import markcoroutinefunction, sync_to_async
from django.db.models import Model

from queuety import clock, codec, undocumented
from queuety.builders.awaitable import Awaitable, T_co, running_scope
from queuety.db.records import JobRecord
from queuety.durations import Seconds, positive, span, valid_moment
from queuety.engine import dispatch
from queuety.exceptions import InvalidDefinition, InvalidValue
from queuety.handlers import arguments, paths, typed
from queuety.jobs import debounce, large_values, lifecycle, limits, middleware
from queuety.jobs.debounce import Debounce
from queuety.jobs.keys import as_text
from queuety.jobs.options import (
    AS_FUNCTION,
    DEFAULT_QUEUE,
    StepOptions,
    Validator,
    valid_options,
    write_options,
)
from queuety.jobs.tenants import active_labels, key_digest
from queuety.make_async import make_async
from queuety.subjects import Subject
from queuety.text import brief
from queuety.validation import at_most

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

_OTHERS_VERBS = ("delay", "delay_on_commit", "apply_async", "enqueue", "defer", "send")


class JobOptions(StepOptions, total=False):
    unique_key: str | int | UUID | Callable[..., object] | None
    debounce: Debounce | None
    delay: Seconds | None
    run_at: datetime | None
    expires: Seconds | datetime | None
    subject: Model | None


@overload
def job(function: Callable[P, R], /) -> "JobFunction[P, R]": ...
@overload
def job(**options: Unpack[JobOptions]) -> Callable[[Callable[P, R]], "JobFunction[P, R]"]: ...
def job(function: Any = None, /, **options: Unpack[JobOptions]) -> Any:
    """Make a module-level function a job that can be dispatched. Calling it still runs it inline.

    The options are `queue`, `priority`, `max_attempts`, `backoff`, `timeout`, `atomic`,
    `concurrency`, `rate_limit`, `delay`, `expires`, `unique_key` and `debounce`.

    With other decorators, `dispatch` checks the outermost signature, or for `transaction.atomic`
    the one inside. If a decorator changes the arguments, pass those of a key function by keyword.
    """
    declared = valid_declaration(options)
    home = sys._getframe(1).f_globals.get("__name__", "")

    def decorate(function: Callable[P, R]) -> JobFunction[P, R]:
        if not inspect.isfunction(function) or "<" in function.__qualname__:
            raise InvalidDefinition(
                f"{brief(getattr(function, '__qualname__', function))} cannot be a job, because a "
                "worker could not import it. Put @queuety.job on a module-level function."
            )
        return JobFunction(function, paths.declared_options(function) | declared, {}, home)

    return decorate if function is None else decorate(function)


@dataclass(frozen=True)
class JobCall(Awaitable[T_co]):
    """A job function with its arguments, for a durable function, a chain, a batch or a schedule."""

    _kind = "job"
    function: "JobFunction[..., Any]"
    """The job function to call."""
    args: Sequence[Any]
    """The positional arguments."""
    kwargs: Mapping[str, Any]
    """The keyword arguments."""

    def __hash__(self) -> int:
        """Without this, `asyncio.gather` would fail before the error that says not to use it."""
        return hash(self.function)

    def dispatch(self) -> int:
        """Queue the call as a job of its own, and return the job's id."""
        return self.function.dispatch(*self.args, **self.kwargs)

    @property
    def _names(self) -> list[str]:
        return [self.function.path]

    def _as_stored(self) -> Mapping[str, Any]:
        function = self.function.function
        return arguments.as_dict(*typed.stored_arguments(function, self.args, self.kwargs))

    def _arguments(self) -> str:
        stored, label = self._as_stored(), f"the arguments of {self.function.__name__}"
        if not (scope := running_scope.get()):
            return codec.encode(stored, label)
        text, scope.large_value = large_values.encode(stored, label, scope.large_value)
        return text

    def _load(self, result: Any) -> Any:
        return typed.loaded_result(self.function.function, result)

    def _new_job(self) -> JobRecord:
        job = self.function._job(self.args, self.kwargs, clock.now(), "the arguments")
        self.function._add_context([job])
        return job


class JobFunction(Generic[P, R]):
    """A function that workers can run, as `@queuety.job` returns it."""

    __name__: str

    def __init__(
        self, function: Callable[P, R], declared: dict[str, Any], given: dict[str, Any], home: str
    ) -> None:
        update_wrapper(self, function)
        if paths.is_async(function):
            markcoroutinefunction(self)
        self.function, self.declared, self.given = function, declared, given
        self._home = home
        self._is_generator = typed.is_generator(function)
        self._path: str | None = None
        self.options = declared | given
        paths.check_options_suit(function, self.options)
        debounce.check_other_options(function.__name__, self.options)
        paths.declare(self, for_steps(declared))

    def __repr__(self) -> str:
        return f"<job {self._path or _dotted_name(self.function)}>"

    @property
    def path(self) -> str:
        """The dotted path at which a worker finds the function, with all its decorators."""
        self._path = self._path or _locate(self.function, self._home)
        return self._path or _dotted_name(self.function)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if scope := running_scope.get():
            name = self.__name__
            scope.refuse(
                f"A durable function has called the job {name} directly, which every replay "
                f"would repeat. Write await {name}.call(...)."
            )
        return self.function(*args, **kwargs)

    if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would allow every attribute.

        def __getattr__(self, name: str) -> Any:
            advice = " Call .dispatch(...) to queue it." if name in _OTHERS_VERBS else ""
            raise AttributeError(f"A job has no attribute {name!r}.{advice}", name=name, obj=self)

    def using(self, **options: Unpack[JobOptions]) -> "JobFunction[P, R]":
        """Return the same job with other options: those of `queuety.job`, `run_at` or `subject`."""
        given = valid_options(options, DISPATCH_OPTIONS)
        if given.get("delay") is not None and given.get("run_at"):
            raise InvalidDefinition("Give delay or run_at, not both.")
        if "delay" in given or "run_at" in given:
            given = {"delay": None, "run_at": None} | given
        return JobFunction(self.function, self.declared, self.given | given, self._home)

    @overload
    def call(
        self: "JobFunction[P, Coroutine[Any, Any, T]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> JobCall[T]: ...
    @overload
    def call(  # type: ignore[overload-overlap]
        self: "JobFunction[P, Generator[Any, Any, T]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> JobCall[T]: ...
    @overload
    def call(
        self: "JobFunction[P, Iterator[Any] | AsyncIterator[Any]]",
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> JobCall[None]: ...
    @overload
    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> JobCall[R]: ...
    def call(self, /, *args: Any, **kwargs: Any) -> JobCall[Any]:
        """Describe a call without dispatching it. A durable function awaits it for its result."""
        arguments.check(self.function, args, kwargs)
        if self.declared and _found_by_name(self.function) is self.function:
            # After `x = job(f, ...)` a workflow finds only `f`, so the call carries the options.
            whole = JobFunction(self.function, self.declared, self.options, self._home)
            return JobCall(whole, args, kwargs)
        return JobCall(self, args, kwargs)

    def dispatch(self, /, *args: P.args, **kwargs: P.kwargs) -> int:
        """Queue a call and return the job's id. A rollback of your transaction removes the job."""
        return self._dispatch([self._job(args, kwargs, clock.now(), "the arguments")])[0]

    async def adispatch(self, /, *args: P.args, **kwargs: P.kwargs) -> int:
        """Do what `dispatch` does, from async code."""
        return await sync_to_async(self.dispatch)(*args, **kwargs)

    def dispatch_many(self, calls: Iterable[Mapping[str, Any]]) -> list[int]:
        """Queue a call for each dict of keyword arguments, all or none. The ids are in order."""
        if isinstance(calls, Mapping | str | bytes) or not isinstance(calls, Iterable):
            raise InvalidValue(f"dispatch_many takes a list of dicts, not {brief(calls)}.")
        jobs = dispatch.within_bulk_limit(self._jobs(calls), lambda job: len(job.arguments or ""))
        return self._dispatch(list(jobs))

    adispatch_many = make_async(dispatch_many)

    def _jobs(self, calls: Iterable[object]) -> Iterator[JobRecord]:
        now = clock.now()
        for n, kwargs in enumerate(at_most(calls, "dispatch_many")):
            if not isinstance(kwargs, dict):
                raise InvalidValue(f"calls[{n}] must be a dict of arguments, not {brief(kwargs)}.")
            yield self._job((), kwargs, now, f"calls[{n}]")

    def _dispatch(self, jobs: list[JobRecord]) -> list[int]:
        self._add_context(jobs)
        return dispatch.dispatch_jobs(jobs)

    def _add_context(self, jobs: list[JobRecord]) -> None:
        paths.check_importable(self.path)
        if context := middleware.captured_context():
            for each in jobs:
                each.context = context

    def _job(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], now: datetime, label: str
    ) -> JobRecord:
        if self._is_generator:
            raise InvalidDefinition(
                f"{self.__name__} is a generator, and only a workflow has a stream. Await its "
                ".call(...) in a durable function, or pass that to queuety.chain()."
            )
        arguments.check(self.function, args, kwargs)
        encoded = arguments.write(*typed.stored_arguments(self.function, args, kwargs), label)
        job = lifecycle.new_job(*self._columns, now, encoded)
        active_labels(self.options.get("subject")).give_to(job)
        if not self._is_plain:
            apply_options(job, self.options, self.function, args, kwargs)
        return job

    @cached_property
    def _is_plain(self) -> bool:
        return self.options.keys().isdisjoint((*DISPATCH_OPTIONS, *limits.OPTIONS))

    @cached_property
    def _columns(self) -> tuple[str, str, str, int]:
        queue, priority = self.options.get("queue", DEFAULT_QUEUE), self.options.get("priority", 0)
        return self.path, stored_options(self.options), queue, priority


def valid_declaration(options: Mapping[str, object]) -> dict[str, Any]:
    """Check and return options that are to apply to every dispatch of a function."""
    declared = valid_options(options, DISPATCH_OPTIONS)
    for name in declared.keys() & {"run_at", "subject"}:
        raise InvalidDefinition(f"{name} belongs to one dispatch. Pass it to .using().")
    if isinstance(declared.get("expires"), datetime):
        raise InvalidDefinition(
            "A moment for expires belongs to one dispatch. Pass it to .using()."
        )
    return declared


def stored_options(options: Mapping[str, Any]) -> str:
    """Return the options of a job function in the form that its rows hold."""
    stored = for_steps(options)
    if debounced := options.get("debounce"):
        stored["debounce"] = debounce.timing(debounced)
    return write_options(stored | AS_FUNCTION)


def apply_options(
    job: JobRecord,
    options: Mapping[str, Any],
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> None:
    """Give a new job of a function its due time, expiry, unique key and limits."""

    def call_key(key: Any) -> object:
        return arguments.key_from(key, function, args, kwargs)

    rules = limits.rules_in(options)
    run_at = options.get("run_at") or job.run_at + (options.get("delay") or timedelta(0))
    expires = options.get("expires")
    job.expires_at = job.created_at + expires if isinstance(expires, timedelta) else expires
    if job.expires_at and job.created_at < run_at >= job.expires_at:
        raise InvalidValue(
            f"{function.__name__} would expire before it is due. A duration for expires counts "
            "from the dispatch."
        )
    debounced = options.get("debounce")
    key = debounced.key if debounced else options.get("unique_key")
    key = call_key(key) if callable(key) else key
    if debounced:
        # A scope of its own keeps the key apart from an equal `unique_key`.
        digest = job.unique_digest = key_digest(job.tenant, f"debounce {job.handler}", as_text(key))
        rules = {"debounce": debounce.one_at_a_time(digest), **rules}
        run_at = debounce.due_at(job.options, job.created_at, job.created_at)
    elif key is not None:
        job.unique_digest = key_digest(job.tenant, job.handler, as_text(key))
    lifecycle.set_due(job, run_at)
    job.limits = limits.write(job.handler, rules, lambda name: call_key(rules[name]["key"]))


def _locate(function: Callable[..., Any], home: str) -> str | None:
    """Return the path of a job's function, or None if its module has yet to give it a name."""
    path, found = _dotted_name(function), _found_by_name(function)
    if found is not None and _stands_for(found, function):
        return path

    def is_its_job(value: object) -> bool:
        # `isinstance` would make a lazy object load itself.
        return type(value) is JobFunction and value.function is function

    modules = (function.__module__, home)
    own_path = paths.path_of_wrapper(path, modules, is_its_job, is_shadowed=found is not None)
    if own_path or undocumented.is_being_imported(function.__module__):
        return own_path
    raise InvalidDefinition(paths.cannot_import(path))


def _stands_for(found: Any, function: Callable[..., Any]) -> bool:
    """Return whether `found`, the object at `function`'s path, wraps, patches or reloads it."""
    if any(layer is function for layer in arguments.layers(found)):
        return True
    if [*arguments.layers(found)][-1] is [*arguments.layers(function)][-1]:
        return False  # It is the same function, with other decorators or none.
    if _dotted_name(found) != _dotted_name(function):
        return True  # A test has patched it.
    return _code_of(found) == _code_of(function)  # Its module has been reloaded.


def _code_of(function: Any) -> list[object]:
    return [layer.__code__ for layer in arguments.layers(function) if inspect.isfunction(layer)]


def _found_by_name(function: Callable[..., Any]) -> object:
    return paths.defined_at(function.__module__, function.__qualname__)


def _dotted_name(function: object) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"


def for_steps(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in DISPATCH_OPTIONS}


def _unique_key(key: object) -> object:
    if key is None or isinstance(key, str | int | UUID) or callable(key):
        return key
    raise InvalidDefinition(f"unique_key must be a string or a function, not {brief(key)}.")


def _delay(given: Seconds | None) -> timedelta | None:
    if given is not None and (delay := span(given, "delay")) < timedelta(0):
        raise InvalidValue(f"delay must not be negative, and is {delay.total_seconds():.12g} s.")
    return None if given is None else delay


def _expires(given: Seconds | datetime | None) -> timedelta | datetime | None:
    if isinstance(given, datetime):
        return valid_moment(given, "expires")
    return None if given is None else positive(given, "expires")


DISPATCH_OPTIONS: dict[str, Validator] = {
    "unique_key": _unique_key,
    "debounce": debounce.valid_debounce,
    "delay": _delay,
    "expires": _expires,
    "run_at": lambda moment: None if moment is None else valid_moment(moment, "run_at"),
    "subject": lambda instance: None if instance is None else Subject.of(instance),
}
