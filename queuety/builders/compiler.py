"""Turning a builder's arguments into a draft, and a draft into a finished definition.

In a draft, a job spec has only the options that were given with it. The rest depend on the whole
chain, and on handlers that are named by path and cannot be imported until Django is set up.
"""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from queuety import codec
from queuety.builders.jobs import DISPATCH_OPTIONS, JobFunction, for_steps
from queuety.durations import Seconds, positive
from queuety.exceptions import HandlerNotFound, InvalidDefinition
from queuety.handlers import paths
from queuety.handlers.paths import Handler
from queuety.jobs import limits
from queuety.jobs.options import (
    AS_FUNCTION,
    DEFAULT_QUEUE,
    Returns,
    StepOptions,
    valid_options,
    write_options,
)
from queuety.statuses import Role
from queuety.text import NAME_LENGTH, brief
from queuety.validation import as_id, at_most, valid_count, valid_name
from queuety.workflows import hooks
from queuety.workflows.definition import Definition, DefinitionNode, JobSpec
from queuety.workflows.steps.base import END, Step
from queuety.workflows.steps.calls import Condition, Repeat

MAX_PARALLEL = 10_000

Backoff = Seconds | Sequence[Seconds]

logger = logging.getLogger("queuety.workflows")


def task(
    handler: Handler,
    options: Mapping[str, object],
    parameters: Sequence[str] = ("state",),
    returns: Returns = "dict",
) -> JobSpec:
    if isinstance(handler, JobFunction):
        raise InvalidDefinition(
            f"{handler.__name__} is a job, and would be given the whole state as its argument. "
            "Call it from a handler that takes the state or, after a chain or a batch, pass "
            f"{handler.__name__}.call(...)."
        )
    path, given = paths.path_of(handler, parameters), valid_options(options)
    if not isinstance(handler, str):
        paths.check_options_suit(handler, paths.declared_options(handler) | given)
    if returns != "dict":
        given["returns"] = returns
    return JobSpec(path, parameters, json.dumps(given, default=_key_function))


def job_task(function: JobFunction[..., Any], call: str | None = None) -> JobSpec:
    """Return the spec for a job function. `call` is the state's key for its arguments."""
    return replace(_job_task(function, DISPATCH_OPTIONS, "a job in a chain or a batch"), call=call)


def awaited_task(function: JobFunction[..., Any]) -> JobSpec:
    """Return the spec for a job function that a durable function has called."""
    refused = ["unique_key", "expires", "debounce", "subject"]
    task = _job_task(function, refused, "a step of a durable function")
    delay, run_at = map(function.options.get, ("delay", "run_at"))
    seconds = delay.total_seconds() if delay else None
    return replace(task, delay=seconds, run_at=run_at.isoformat() if run_at else None)


def _job_task(function: JobFunction[..., Any], refused: Iterable[str], where: str) -> JobSpec:
    for name in refused:
        if function.options.get(name) is not None:
            raise InvalidDefinition(
                f"{function.__name__} has {name}, which {where} cannot. "
                f"Take it off with .using({name}=None)."
            )
    given = for_steps(function.given) | AS_FUNCTION
    return JobSpec(function.path, None, json.dumps(given, default=_key_function))


def _key_function(function: object) -> dict[str, str]:
    try:
        return {"function": paths.path_of(function, None)}
    except InvalidDefinition:
        raise InvalidDefinition(
            "A worker could not import this limit's key function. Define it at module level, or "
            "give the limit in the handler's own @queuety.step(...) or @queuety.job(...)."
        ) from None


def hook(
    handler: Handler, timeout: Seconds | None, max_attempts: int | None, backoff: Backoff | None
) -> JobSpec:
    given = {"timeout": timeout, "atomic": False, "max_attempts": 1}
    draft = task(handler, {**given, **retries(max_attempts, backoff)})
    return replace(draft, options=json.dumps(hooks.with_retries(json.loads(draft.options))))


def retries(max_attempts: int | None, backoff: Backoff | None, usual: int = 1) -> StepOptions:
    """Return the retry options that a hook method was given. `usual` is its default attempts."""
    given: StepOptions = {}
    if max_attempts is not None:
        given["max_attempts"] = max_attempts
    if backoff is not None:
        given["backoff"] = backoff
        if given.get("max_attempts", usual) == 1:
            raise InvalidDefinition(
                "backoff= has no effect on a hook with one attempt. Pass max_attempts=2 or more."
            )
    return given


def condition(given: Handler, options: Mapping[str, object]) -> Condition:
    """Return a condition. A string is a key of the state, unless it is a dotted path."""
    if isinstance(given, str) and not (
        "." in given and all(map(str.isidentifier, given.split(".")))
    ):
        return valid_name(given, "A condition's key")
    return task(given, placement(options), returns="bool")


def loop(steps: Sequence[Step], word: str, target: str, test: Handler, most: int | None) -> Repeat:
    if not any(step.name == target for step in reversed(steps)):
        raise InvalidDefinition(
            f"repeat_{word} goes back to {brief(target)}, but the steps before it are "
            f"{', '.join(step.name for step in steps) or 'none'}."
        )
    limit = None if most is None else valid_count(most, "max_iterations")
    return Repeat(f"repeat_{word}", target, condition(test, {}), word == "while", limit)


def window(given: int | None) -> int | None:
    return None if given is None else valid_count(given, "max_parallel", MAX_PARALLEL)


def targets(given: object) -> Sequence[int] | str:
    if isinstance(given, str):
        return valid_name(given, "The key of the awaited workflows")
    listed = given if isinstance(given, list | tuple) else [None]
    ids = [as_id(each) for each in at_most(listed, "A wait for workflows", InvalidDefinition)]
    if None in ids:
        raise InvalidDefinition(
            f"A wait for workflows takes an id or a key of the state, not {brief(given)}."
        )
    return [workflow_id for workflow_id in ids if workflow_id]


def placement(options: Mapping[str, object]) -> dict[str, object]:
    """Return the options that a condition or a reducer shares with its step."""
    return {name: options[name] for name in ("queue", "priority") if name in options}


def name_of(task: JobSpec) -> str:
    return task.handler.rpartition(".")[2][: NAME_LENGTH - 10]


def key(given: str | None, label: str) -> str | None:
    return None if given is None else valid_name(given, label)


def several(given: object, label: str) -> list[Any]:
    if not isinstance(given, list | tuple) or not given:
        raise InvalidDefinition(f"{label} must be a list that is not empty, not {brief(given)}.")
    return list(at_most(given, label, InvalidDefinition))


def waiting(
    result_key: str | None, timeout: Seconds | None, on_timeout: str | None
) -> dict[str, Any]:
    if on_timeout is not None and timeout is None:
        raise InvalidDefinition("on_timeout= needs a timeout=.")
    if callable(on_timeout):
        raise InvalidDefinition("on_timeout= takes a step's name, not its handler.")
    return {
        "result_key": key(result_key, "result_key"),
        "timeout": None if timeout is None else positive(timeout, "timeout").total_seconds(),
        "on_timeout": key(on_timeout, "on_timeout"),
    }


def matching(match: object, correlate: str | None) -> dict[str, Any]:
    if match is not None and not isinstance(match, dict):
        raise InvalidDefinition(f"match must be a dict, not {brief(match)}.")
    if match and isinstance(correlate, str) and correlate in match:
        raise InvalidDefinition(
            f"match= and correlate= both name {correlate!r}, and only the state's value would "
            "count. Take it out of one of them."
        )
    return {
        # The limit is given here, because the settings may not be loaded yet.
        "match": codec.encode(match, "match", limit=2**20) if match else None,
        "correlate": key(correlate, "correlate"),
    }


def check_whole(draft: Definition) -> None:
    """Raise for the mistakes that only the end of the chain can show."""
    if not draft.steps:
        raise InvalidDefinition(f"{draft.name} has no steps. Add one with .then(handler).")
    if draft.hook(Role.ON_OVERDUE) and draft.soft_deadline is None:
        raise InvalidDefinition(
            f"{draft.name} has on_overdue() but can never be overdue. Add should_complete_within()."
        )
    for step in draft.steps:
        step.check()
        for destination in step.destinations():
            if destination != END and destination not in draft.positions:
                raise InvalidDefinition(
                    f"{step.name} jumps to {destination!r}, but the steps of {draft.name} are "
                    f"{', '.join(draft.positions)}."
                )


def finished(value: Any, defaults: Mapping[str, Any]) -> Any:
    """Return a draft, or any piece of one, with the final options of every job spec."""
    if isinstance(value, JobSpec):
        return _finished_task(value, defaults)
    if isinstance(value, DefinitionNode):
        parts = {
            field.name: finished(getattr(value, field.name), defaults) for field in fields(value)
        }
        return replace(value, **parts)
    if isinstance(value, list | tuple):
        return tuple(finished(each, defaults) for each in value)
    if isinstance(value, dict):
        return {role: _unlimited(finished(each, {})) for role, each in value.items()}
    return value


def _unlimited(hook: JobSpec) -> JobSpec:
    """Remove a hook's limits, so that it does not wait for those that its handler has as a step."""
    options = hooks.without_limits(json.loads(hook.options))
    return hook if hook.call else replace(hook, options=write_options(options))


def _finished_task(draft: JobSpec, defaults: Mapping[str, Any]) -> JobSpec:
    handler, given = None, json.loads(draft.options)
    try:
        handler = paths.find(draft.handler)
    except HandlerNotFound as missing:
        logger.warning("%s It is dispatched for workers that can import it.", missing)
        given["given"] = sorted(given)
    else:
        paths.check_importable(draft.handler)
        paths.check_shape(handler, draft.handler, draft.parameters)
    for rule in limits.rules_in(given).values():
        if not limits.has_fixed_key(rule):
            paths.check_importable(rule["key"]["function"])
    options = {**defaults, **paths.declared_options(handler), **given}
    paths.check_options_suit(handler, options)
    queue, priority = options.get("queue", DEFAULT_QUEUE), options.get("priority", 0)
    return replace(draft, options=write_options(options), queue=queue, priority=priority)
