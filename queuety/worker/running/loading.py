"""Loading a job's handler, arguments and limit keys, or saying why this code cannot."""

import json
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from django.db import Error, transaction

from queuety import codec
from queuety.builders.jobs import JobFunction
from queuety.conf import settings
from queuety.db import database
from queuety.db.records import JobRecord
from queuety.exceptions import HandlerNotFound, InvalidValue, Mismatch
from queuety.handlers import arguments, paths, typed
from queuety.handlers.arguments import Arguments, key_from
from queuety.jobs import limits, middleware
from queuety.jobs.context import Claim
from queuety.jobs.keys import as_text
from queuety.jobs.lifecycle import describe
from queuety.jobs.options import Options, read_options, write_options
from queuety.statuses import Role
from queuety.worker.functions.cache import cache
from queuety.worker.running import calling, event_loop

#: The prefix of the error for a handler whose signature does not fit its job's stored arguments.
MISFIT = "The handler has changed."

#: The modules that call a handler, and so are where arguments that do not fit it raise an error.
_CALLERS = (
    "queuety.jobs.",
    "queuety.handlers.",
    "queuety.builders.",
    "django.tasks.",
    "django_tasks.",
    "contextlib",
)
_PARAMETERS = {1: ("state",), 2: ("state", "outcomes"), 3: ("state", "item", "index")}


def load(claim: Claim) -> tuple[Callable[..., Any], Callable[..., Any], Arguments]:
    """Return the handler, what to call in its place, and the arguments. No handler is called."""
    job, options = claim.job, claim.options
    if options.problem:
        raise Mismatch(options.problem)
    try:
        if type(job.role) is not Role:
            raise Mismatch(f"This version of queuety does not know the job's role, {job.role!r}.")
        if job.limits and not limits.gates(job.limits):
            raise Mismatch("The job's limits cannot be read.")
        if job.context and settings().middleware:
            codec.decode(job.context)
        callee = handler = paths.find(job.handler)
        if paths.stand_ins:
            callee = paths.stand_ins.get(job.handler, handler)
        if options.runner:
            callee = paths.find(options.runner)(callee, job)
        if options.takes == "call":
            claim.arguments = cache.arguments_of(job)
            given = arguments.read(claim.arguments)
            if not options.runner and (types := typed.types_of(handler)):
                given, claim.result_type = types.load_arguments(*given), types.result
            return handler, callee, given
        return handler, callee, _step_arguments(claim)
    except (Mismatch, Error):
        raise
    except HandlerNotFound as missing:
        raise Mismatch(str(missing)) from missing.__cause__
    except (Exception, SystemExit) as error:
        raise Mismatch(f"The job cannot be loaded. {describe(error)}") from error


def _step_arguments(claim: Claim) -> Arguments:
    job, state = claim.job, codec.decode(claim.state)
    if type(state) is not dict:
        raise Mismatch("The workflow's state is not a dict.")
    given = [state if job.role is Role.STEP else codec.public(state)]
    return given + codec.decode(job.arguments) if job.arguments else given, {}


def misfit(job: JobRecord, options: Options, handler: Any, given: Arguments) -> str | None:
    """Return why a handler cannot be called with these arguments, or None if it can."""
    args, kwargs = given
    try:
        if options.takes == "state":
            paths.check_shape(handler, job.handler, _PARAMETERS.get(len(args)))
            return None
        function = handler.function if isinstance(handler, JobFunction) else handler
        if options.runner:  # It is a task, which may be given a context first.
            takes_context = "takes_context" in codec.decode(job.payload or codec.EMPTY)
            args = [None, *args] if getattr(handler, "takes_context", takes_context) else args
            function = getattr(handler, "func", handler)
        paths.check_shape(function, job.handler, None)
        arguments.check(function, args, kwargs)
    except InvalidValue as refusal:
        return f"{MISFIT} {refusal}"
    return None


def misfit_behind(claim: Claim, error: BaseException) -> str | None:
    """If an exception only says that the arguments do not fit the handler, return why."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    raiser = frames[-1].f_globals.get("__name__", "") if frames else ""
    if not (raiser.startswith(_CALLERS) and isinstance(error, TypeError | AttributeError)):
        return None
    try:
        handler, _, given = load(claim)
        return misfit(claim.job, claim.options, handler, given)
    except Exception:
        return None


def is_needed(job: JobRecord, options: Options) -> bool:
    is_limited = bool(options.concurrency or options.rate_limit)
    return options.given is not None or (is_limited and not job.limits)


def prepared(claim: Claim, handler: Callable[..., Any], arguments: Arguments) -> JobRecord:
    """Return a copy of the job, with its handler's declared options and the gates of its limits."""
    job = _with_declared_options(claim.job, handler)
    options = read_options(job.options)
    functions = key_functions(job, handler)
    keys: dict[str, object] = {}
    errors: list[Exception] = []

    def find_keys(*args: Any, **kwargs: Any) -> None:
        # The keys are not returned, because middleware may replace a result or catch an error.
        errors.clear()
        try:
            for option, function in functions.items():
                if options.takes == "call":
                    key = key_from(function, handler, args, kwargs)
                else:
                    key = function(*args)
                # A lazy string must be read while the middleware's language is active.
                keys[option] = None if key is None else as_text(key)
        except Exception as error:
            errors.append(error)
            raise

    if functions and settings().middleware:
        with ExitStack() as stack:  # The middleware finds what it would find around the handler.
            if options.atomic:
                stack.enter_context(transaction.atomic(database().alias))
            if paths.is_async(handler):
                stack.enter_context(event_loop.shared.for_async_to_sync())
            middleware.call(
                middleware.Run(calling.call, claim, find_keys, *arguments, is_for_key=True)
            )
    else:
        find_keys(*arguments[0], **arguments[1])
    if errors:
        raise errors[0]
    return replace(job, limits=limits.write(job.handler, options.rules, keys.get))


def key_functions(job: JobRecord, handler: Callable[..., Any]) -> dict[str, Any]:
    """Return the functions that give the keys of a job's limits, unless it has its keys."""
    rules = {} if job.limits else read_options(job.options).rules
    return {
        option: key_function(handler, option, rule)
        for option, rule in rules.items()
        if not limits.has_fixed_key(rule)
    }


def key_function(handler: Callable[..., Any], option: str, rule: limits.Rule) -> Any:
    try:
        if path := rule["key"]["function"]:
            return paths.find(path)
    except HandlerNotFound as missing:
        raise Mismatch(str(missing)) from missing.__cause__
    if callable(declared := (paths.declared_options(handler).get(option) or {}).get("key")):
        return declared
    raise Mismatch(f"The handler no longer declares the key function of its {option}.")


def _with_declared_options(job: JobRecord, handler: Callable[..., Any]) -> JobRecord:
    stored = json.loads(job.options)
    if (given := stored.pop("given", None)) is None:
        return job
    declared = {k: v for k, v in paths.declared_options(handler).items() if k not in given}
    return replace(
        job,
        limits=None,
        options=write_options(stored | declared),
        queue=declared.get("queue", job.queue),
        priority=declared.get("priority", job.priority),
    )
