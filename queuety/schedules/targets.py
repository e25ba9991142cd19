"""What a schedule dispatches, and how a row names it so that a worker finds the deployed code."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from queuety import codec
from queuety.builders import registry
from queuety.builders.batches import JobGroup
from queuety.builders.compiler import check_whole
from queuety.builders.functions import DurableWorkflow, FunctionBuilder
from queuety.builders.jobs import JobCall, JobFunction
from queuety.builders.workflows import WorkflowBuilder
from queuety.exceptions import InvalidDefinition, InvalidState, InvalidValue, Mismatch, QueuetyError
from queuety.handlers import arguments, paths, signatures, typed
from queuety.jobs import limits
from queuety.text import brief
from queuety.workflows.definition import Definition, JobSpec, tasks_in

#: What users may give to a schedule.
Schedulable = (
    JobFunction[..., Any] | JobCall | JobGroup | WorkflowBuilder | DurableWorkflow[..., Any]
)
#: A job with its arguments, or a workflow with its state.
Target = JobCall | JobGroup

_ABSENT = object()


@dataclass(frozen=True, eq=False, repr=False)
class StoredBuilder(WorkflowBuilder):
    """A workflow that is not registered, as it was when its schedule was set."""

    stored: list[Definition] = field(kw_only=True)

    @property
    def _definitions(self) -> list[Definition]:
        return self.stored

    @property
    def _tasks(self) -> list[JobSpec]:
        return list(tasks_in(self.stored))


def with_payload(given: object, payload: object) -> Target:
    if not isinstance(payload, dict | None):
        raise InvalidDefinition(f"payload must be a dict, not {brief(payload)}.")
    if isinstance(given, JobFunction):
        return given.call(**(payload or {}))
    if isinstance(given, DurableWorkflow):
        given._refuse_options("A schedule", *given._given)
        arguments.check(given.function, (), payload or {})
        return JobGroup(given._builder, payload or {})
    if isinstance(given, WorkflowBuilder):
        check_whole(given.draft)
        return JobGroup(given, payload or {})
    if isinstance(given, JobCall | JobGroup) and not payload:
        return given
    raise InvalidDefinition(
        "A schedule takes a @queuety.job function or a workflow, with its arguments in `payload`, "
        f"or else a job's call, a chain or a batch with no payload. It cannot take {brief(given)}."
    )


def name_of(target: Target) -> str:
    """Return the path of a job, or the name of a workflow."""
    return target.function.path if isinstance(target, JobCall) else target.name


def tasks_of(target: Target) -> Sequence[JobSpec]:
    return target.builder._tasks if isinstance(target, JobGroup) else []


def needs_project_code(target: Target) -> bool:
    """Return whether a dispatch would run the project's code, or wait for its transactions.

    Key functions and imports are such code, and a debounce locks a key that the project may hold.
    """
    if isinstance(target, JobGroup):
        is_compiled = isinstance(target.builder, StoredBuilder)
        return not (is_compiled or all(paths.already_imported(t.handler) for t in tasks_of(target)))
    options = target.function.options
    keys = [rule["key"] for rule in limits.rules_in(options).values()]
    return bool(options.get("debounce")) or any(map(callable, [*keys, options.get("unique_key")]))


# Writing


def write_payload(target: Target) -> str:
    """Encode the arguments or the state. Defaults are left out, since a deploy may change them."""
    if isinstance(target, JobCall):
        stored = target._as_stored()
    elif isinstance(builder := target.builder, FunctionBuilder):
        builder._as_stored(dict(target.state))  # This checks the defaults too.
        stored = typed.stored_arguments(builder.function, (), target.state)[1]
    else:
        stored = dict(target.state)
    return codec.encode(stored, "its payload")


def write(target: Target) -> str:
    """Return a reference to a job or workflow, or the whole of a workflow that has no reference."""
    if isinstance(target, JobCall):
        paths.check_importable(path := target.function.path)
        return _write_job(path, target.function.options)
    builder = target.builder
    definitions = builder._definitions  # Like a dispatch, this refuses a handler that is unfit.
    if function := builder.draft.function:
        paths.check_importable(function.handler)
        return codec.encode({"function": function.handler})
    if registry.current_digest(builder.name) == definitions[0].digest:
        return codec.encode({"workflow": builder.name})
    return codec.encode({"definitions": [each.content for each in definitions]}, "its workflow")


def _write_job(path: str, options: Mapping[str, Any]) -> str:
    """Keep only the options that differ from the decorator's, so that ticks follow a deploy."""
    found = _job_in(paths.already_imported(path))
    usual = found.options if found else {}
    given = {name: value for name, value in options.items() if usual.get(name, _ABSENT) != value}
    given.pop("subject", None)  # The schedule's own columns have it.
    for name, value in given.items():
        try:
            codec.encode(value)
        except InvalidState:
            raise InvalidValue(
                f"The option {name} of {path} cannot be stored with a schedule. Give it to the "
                "job's decorator, as in @queuety.job(...), instead of .using()."
            ) from None
    return codec.encode({"job": path, "options": given})


# Reading


def is_job(text: str) -> bool:
    return "job" in _reference(text)


def missing_code(text: str) -> str | None:
    """Return the path or the name of a target that this code lacks. Nothing is imported."""
    reference = _reference(text)
    if name := reference.get("workflow"):
        return None if registry.current_digest(name) else str(name)
    path = reference.get("job") or reference.get("function")
    return path if path and signatures.is_missing(path) else None


def loads_without_project_code(text: str) -> bool:
    """Return whether `load` would neither import a module nor convert a typed argument."""
    reference = _reference(text)
    if not (path := reference.get("job") or reference.get("function")):
        return True
    found = paths.already_imported(paths.renamed(path))
    return found is not None and not typed.types_of(found)


def load(text: str, payload: str) -> Target:
    """Return the target that a row names, as this code has it, or raise Mismatch."""
    try:
        return _load(text, payload)
    except QueuetyError as error:
        raise Mismatch(str(error)) from error.__cause__
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise Mismatch("Its target or its payload is damaged.") from error


def _load(text: str, payload: str) -> Target:
    match _reference(text):
        case {"job": str(path), "options": dict(given)}:
            job = _find_job(path, given)
            args, kwargs = typed.loaded_arguments(job.function, *arguments.read(payload))
            return job.call(*args, **kwargs)
        case {"function": str(path)}:
            if not isinstance(found := paths.find(path), DurableWorkflow):
                raise Mismatch(f"{path} is no longer a durable function.")
            state = typed.loaded_arguments(found.function, (), codec.decode(payload))[1]
            return with_payload(found, dict(state))
        case {"workflow": str(name)}:
            return with_payload(registry.find(name), dict(codec.decode(payload)))
        case _:
            return JobGroup(_stored_builder(text), dict(codec.decode(payload)))


@lru_cache(maxsize=256)
def _reference(text: str) -> Mapping[str, Any]:
    return dict(codec.decode(text))


@lru_cache(maxsize=256)
def _stored_builder(text: str) -> StoredBuilder:
    definitions = list(map(Definition.read, _reference(text)["definitions"]))
    return StoredBuilder(definitions[0], stored=definitions)


def _find_job(path: str, given: dict[str, Any]) -> JobFunction[..., Any]:
    if job := _job_in(found := paths.find(path)):
        if not given:
            return job
        return JobFunction(job.function, job.declared, job.given | given, job._home)
    if not inspect.isfunction(found):
        raise Mismatch(f"{path} is no longer a job.")
    # After `x = job(f)` the path leads to the plain function, and the row has all the options.
    return JobFunction(found, {}, given, found.__module__)


def _job_in(found: object) -> JobFunction[..., Any] | None:
    return next((each for each in arguments.layers(found) if type(each) is JobFunction), None)
