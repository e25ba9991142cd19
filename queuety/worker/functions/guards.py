"""Running a durable function's code with what a replay can repeat, and with nothing else."""

import threading
from collections.abc import Callable
from contextvars import Context
from datetime import tzinfo
from typing import Any, NamedTuple, NoReturn, TypeVar

from django.db import Error, connections
from django.utils import timezone, translation

from queuety import undocumented
from queuety.builders.awaitable import Scope, current_scope, running_scope
from queuety.conf import settings
from queuety.exceptions import Fail, InvalidContext, Mismatch
from queuety.jobs import middleware
from queuety.jobs.context import Claim, running_claim
from queuety.jobs.lifecycle import RetryLater, describe
from queuety.jobs.tenants import Labels
from queuety.worker.functions import stalls

T = TypeVar("T")

QUERY = (
    "A durable function cannot use the database, because a replay must decide the same way. "
    "Move the query into a job, and await that job's .call()."
)
OTHER_AWAIT = (
    "A durable function can await only calls, durable.gather(), durable.sleep() and the waits of "
    "durable. Move anything else into a job, and await that job's .call(). For several calls at "
    "once, use durable.gather(). For a time limit, give the job or the wait a timeout."
)


class _Repeatable:
    """Stands in for a claim or its job, with only the attributes that are the same in a replay."""

    def __init__(self, **attributes: object) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise InvalidContext(
            "In a durable function, queuety.current() has only workflow_id, tenant, context and "
            "scheduled_for, because a replay must decide the same way. Use the rest in a job."
        )


class Locale(NamedTuple):
    language: str | None
    zone: tzinfo


def _active_locale() -> Locale:
    return Locale(translation.get_language(), timezone.get_current_timezone())


def _activate(locale: Locale) -> None:
    if locale != _active_locale():
        translation.activate(locale.language) if locale.language else translation.deactivate_all()
        timezone.activate(locale.zone)


class Surroundings(NamedTuple):
    """What a function's body finds around it."""

    claim: Any
    #: It is None if there is no middleware.
    locale: Locale | None

    @classmethod
    def of(cls, claim: Claim) -> "Surroundings":
        """Find the language and time zone that middleware gives to the jobs of a claim's run."""
        job, found = claim.job, list[Locale]()

        def look(*_: object) -> None:
            found.append(_active_locale())

        def call_middleware() -> None:
            running_claim.set(claim)
            middleware.call(middleware.Run(look, claim, look, (), {}, is_for_key=True))

        try:
            if settings().middleware:
                Context().run(call_middleware)
        except (Error, Fail, RetryLater):
            raise
        except Exception as error:
            raise Mismatch(f"Middleware has raised {describe(error)}") from error
        names = ("workflow_id", "context", "role", "is_function", *Labels._fields)
        known = _Repeatable(**{name: getattr(job, name) for name in names})
        return cls(_Repeatable(job=known), found[0] if found else None)


class _Refusing:
    """Stands in for a database connection or an event loop, and refuses every use."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        current_scope("This").refuse(self._message)


_CONNECTION: Any = _Refusing(QUERY)
_LOOP: Any = _Refusing(OTHER_AWAIT)


#: Django has context variables for the connections of each thread, which are slow to set. So each
#: thread keeps their values for when every connection refuses, as `refusing`.
_thread = threading.local()


class Guard:
    """Gives one function context variables of its own, on whichever thread it goes on."""

    def __init__(self, scope: Scope, surroundings: Surroundings) -> None:
        self._scope, self._locale, self._context = scope, surroundings.locale, Context()
        self._last_thread: Context | None = None
        self._context.run(running_scope.set, scope)
        self._context.run(running_claim.set, surroundings.claim)

    def run(self, function: Callable[..., T], *args: Any) -> T:
        callers_loop = undocumented.running_loop()
        # With a loop running, Django keeps connections in the context and not on the thread.
        undocumented.set_running_loop(_LOOP)
        try:
            if (refusing := getattr(_thread, "refusing", None)) is None:
                refusing = _thread.refusing = Context()
                refusing.run(_replace_connections)
            return self._context.run(self._run_inside, refusing, function, *args)
        finally:
            undocumented.set_running_loop(callers_loop)

    def _run_inside(self, refusing: Context, function: Callable[..., T], *args: Any) -> T:
        if refusing is not self._last_thread:  # Django hides what was set on another thread.
            self._last_thread = refusing
            for variable, value in refusing.items():
                variable.set(value)
            if self._locale:
                _activate(self._locale)
        variables = len(self._context)
        result = stalls.watched(self._scope, function, *args)
        if self._locale or len(self._context) > variables:  # It may have activated its own.
            self._locale = _active_locale()
        return result


def _replace_connections() -> None:
    for alias in connections:
        connections[alias] = _CONNECTION
