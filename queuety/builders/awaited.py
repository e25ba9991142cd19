"""What a durable function uses besides calls: gathers, waits, races and the rest."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from random import Random
from typing import Any, Literal, NoReturn, TypeVar, overload
from uuid import UUID

from queuety import codec
from queuety.builders import compiler
from queuety.builders.awaitable import Awaitable, Compensation, current_scope
from queuety.builders.dispatchable import Dispatchable, WorkflowCall
from queuety.builders.jobs import JobCall, JobFunction
from queuety.durations import Seconds, span, valid_moment
from queuety.exceptions import InvalidValue, StepFailed
from queuety.jobs.keys import valid_key
from queuety.text import NAME_LENGTH, brief, digest_of
from queuety.validation import at_most, valid_flag, valid_name
from queuety.workflows.definition import JobSpec, read_node, write_node
from queuety.workflows.steps import awaited, waits
from queuety.workflows.steps.awaited import RESULT, Child
from queuety.workflows.steps.base import Step
from queuety.workflows.steps.failure_limit import FailureLimit
from queuety.workflows.steps.gather import Gather
from queuety.workflows.steps.quorum import Quorum
from queuety.workflows.steps.race import Race, RaceOfCalls

T = TypeVar("T")

MAX_RACERS = 100

Call = JobCall[Any] | WorkflowCall[Any]
#: The options that a workflow gives to all its jobs, as pairs so that they can be a cache's key.
Defaults = tuple[tuple[str, Any], ...]


@dataclass(frozen=True, slots=True)
class Decision:
    """The answer that `wait_for_decision` returns."""

    approved: bool
    """True after `approve`, and False after `reject`."""
    data: Any
    """The data that was passed to `approve` or `reject`."""


@dataclass(frozen=True, eq=False)
class _Wait(Awaitable[Any]):
    _kind: str
    step: Step
    names: list[str]
    #: The moment at which it ends, if it was given one, or the arguments to continue as new with.
    given: str
    seconds: float | None = None
    match: str | None = None

    @property
    def _said(self) -> str:
        return f"{self.seconds} {self._encoded} {self.match}"

    @property
    def _names(self) -> list[str]:
        return self.names

    def _arguments(self) -> str:
        return self.given


class _DecisionWait(_Wait):
    def _load(self, result: Any) -> Decision:
        return Decision(result["outcome"] == "approved", result["data"])


def sleep(duration: Seconds) -> Awaitable[None]:
    """Sleep durably, holding no thread or job. A duration of zero or less ends at once."""
    seconds = max(0.0, span(duration, "The duration").total_seconds())
    return _Wait("sleep", awaited.AwaitedDelay("sleep", seconds), [], "", seconds)


def sleep_until(moment: datetime) -> Awaitable[None]:
    """Sleep durably until an aware datetime. One in the past ends at once."""
    return _Wait("sleep", awaited.AwaitedDelay("sleep", 0), [], _written(moment, "The moment"))


def wait_for_signal(
    name: str, *, match: dict[str, Any] | None = None, timeout: Seconds | datetime | None = None
) -> Awaitable[Any]:
    """Wait for `queuety.signal(id, name, data)`, and give its data. One sent early is kept."""
    name, (seconds, until) = valid_name(name, "A signal's name"), _timeout(timeout)
    step = awaited.AwaitedSignal(
        f"wait_for_{name}"[:NAME_LENGTH],
        [name],
        **compiler.matching(match, None),
        result_key=RESULT,
        timeout=seconds,
    )
    return _Wait("signal", step, [name], until, seconds, step.match)


def wait_for_decision(
    name: str = "wait_for_decision", *, timeout: Seconds | datetime | None = None
) -> Awaitable[Decision]:
    """Wait for `queuety.approve` or `queuety.reject`. They can pass `name` as their `step`."""
    name, (seconds, until) = valid_name(name, "A step's name"), _timeout(timeout)
    step = awaited.AwaitedDecision(
        name, waits.ANSWERS, quorum=Quorum(1), result_key=RESULT, timeout=seconds
    )
    return _DecisionWait("decision", step, [name], until, seconds)


def wait_for_event(
    key: str | int | UUID, *, timeout: Seconds | datetime | None = None
) -> Awaitable[Any]:
    """Wait for `queuety.publish(key, data)`, and give its data. It may have come before."""
    key, (seconds, until) = valid_key(key, "An event's key"), _timeout(timeout)
    step = awaited.AwaitedEvent("wait_for_event", key, result_key=RESULT, timeout=seconds)
    return _Wait("event", step, [], until, seconds, key)


def _timeout(given: Seconds | datetime | None) -> tuple[float | None, str]:
    """A computed timeout may have run out already, so zero or less is not refused."""
    if isinstance(given, datetime):
        return None, _written(given, "timeout")
    return None if given is None else span(given, "timeout").total_seconds(), ""


def _written(moment: datetime, label: str) -> str:
    return valid_moment(moment, label).astimezone(UTC).isoformat()


@dataclass(frozen=True, eq=False)
class _Racing(Awaitable[tuple[str, Any]]):
    _kind = "race"
    racers: dict[str, Awaitable[Any]]
    seconds: float | None
    until: str

    @property
    def _names(self) -> list[str]:
        return [*self.racers, *(name for each in self.racers.values() for name in each._names)]

    @property
    def _shape(self) -> str:
        return " ".join(each._kind for each in self.racers.values())

    @property
    def _said(self) -> str:
        return "\n".join([*(r._said for r in self.racers.values()), f"{self.seconds} {self.until}"])

    def _arguments(self) -> str:
        return "\n".join([*(each._encoded for each in self.racers.values()), self.until])

    def _load(self, result: Any) -> tuple[str, Any]:
        return result[0], self.racers[result[0]]._load(result[1])


def first(
    *, timeout: Seconds | datetime | None = None, **racers: Awaitable[Any]
) -> Awaitable[tuple[str, Any]]:
    """Race up to 100 waits, sleeps, jobs and children, and give the winner's name and result.

    The winner is the one that ended first by the times that `now` gives, and a tie goes to the one
    named first. If it failed, its failure is raised. After `timeout`, TimedOut is raised. A wait
    that loses consumes nothing, and a job or a child that loses is cancelled. No call starts if a
    wait has ended already. A retry of a race that failed also revives the calls that lost.
    """
    scope = current_scope("durable.first()")
    if not 0 < len(racers) <= MAX_RACERS:
        raise InvalidValue(f"durable.first() takes 1 to {MAX_RACERS} steps, not {len(racers):,}.")
    for name, each in racers.items():
        valid_name(name, "A name in a race")
        if not isinstance(each, JobCall | WorkflowCall | _Wait) or each._kind == "continue":
            raise InvalidValue(
                f"durable.first() takes waits, sleeps and calls, and {name}= is none of those. To "
                "race a gather, a helper or another race, put it in a workflow."
            )
        scope.use(each)
    if sum(each._kind == "decision" for each in racers.values()) > 1:
        raise InvalidValue("A race can have only one decision, since an answer would fit each.")
    return _Racing(racers, *_timeout(timeout))


@dataclass(frozen=True, eq=False)
class Gathering(Awaitable[list[Any]]):
    _kind = "gather"
    calls: Sequence[Call]
    max_parallel: int | None
    return_exceptions: bool
    failure_limit: FailureLimit | None

    @cached_property
    def _paths(self) -> list[str]:
        return [call._names[0] for call in self.calls]

    @property
    def _names(self) -> list[str]:
        return list(dict.fromkeys(self._paths))

    @property
    def _shape(self) -> str:
        """The number of calls, and a digest of which name each has. A rename leaves it alone."""
        positions = {name: position for position, name in enumerate(self._names)}
        return f"{len(self.calls)}:{digest_of([positions[path] for path in self._paths])[:16]}"

    def _arguments(self) -> str:
        return "\n".join(call._encoded for call in self.calls)


@overload
def gather(
    calls: Iterable[Awaitable[T]],
    *,
    max_parallel: int | None = None,
    return_exceptions: Literal[False] = False,
    allow_failures: Literal[False] = False,
) -> Awaitable[list[T]]: ...
@overload
def gather(
    calls: Iterable[Awaitable[T]],
    *,
    max_parallel: int | None = None,
    return_exceptions: bool = False,
    allow_failures: bool | float = False,
) -> Awaitable[list[T | StepFailed]]: ...
def gather(
    calls: Iterable[Awaitable[Any]],
    *,
    max_parallel: int | None = None,
    return_exceptions: bool = False,
    allow_failures: bool | float = False,
) -> Awaitable[list[Any]]:
    """Run calls of jobs or workflows at once, as one step, and give their results in order.

    A call that fails raises StepFailed, once the calls that have started have ended. With
    `return_exceptions`, each failure is given in the place of its result instead. `allow_failures`
    does that for up to a count of failures, or a fraction such as 0.01, and raises at one more.
    """
    scope, listed = current_scope("durable.gather()"), list[Call]()
    size = 0
    for call in at_most(calls if isinstance(calls, Iterable) else [None], "durable.gather()"):
        if not isinstance(call, JobCall | WorkflowCall):
            raise InvalidValue(
                "durable.gather() takes one list of calls such as invite.call(7), not "
                f"{brief(call or calls)}. To gather a helper or a wait, put it in a workflow."
            )
        scope.use(call)
        listed.append(call)
        codec.check_size(size := size + len(call._encoded) + 1, "the arguments of a gather")
    limit = FailureLimit.of(allow_failures)
    is_tolerant = valid_flag(return_exceptions, "return_exceptions") or bool(allow_failures)
    return Gathering(listed, compiler.window(max_parallel), is_tolerant, limit)


def compensate(call: JobCall[Any]) -> Compensation:
    """Have a job run if the workflow is compensated. The latest to be added runs first.

    It keeps its arguments whatever you deploy, unless a rewind or a retry adds it anew.
    """
    scope = current_scope("durable.compensate()")
    if not isinstance(call, JobCall):
        raise InvalidValue(
            f"durable.compensate() takes a job's call such as refund.call(7), not {brief(call)}."
        )
    scope.use(call)
    return Compensation(call, scope.undos)


def continue_as_new(*args: Any, **kwargs: Any) -> Awaitable[NoReturn]:
    """Start the run's function again from the top, with these arguments. The await never returns.

    The run keeps its id, keys, subject, deadline, unread signals and what `set_state` has set. Its
    compensations are released, its patches are forgotten, and no `finally` block runs a step.
    Replays, rewinds, forks and the limit of 50,000 steps then count from here.
    """
    scope = current_scope("durable.continue_as_new()")
    scope.use(call := scope.call_anew(*args, **kwargs))
    return _Wait("continue", awaited.ContinueAsNew("continue_as_new"), [], call._encoded)


def set_state(**values: Any) -> None:
    """Merge values into the run's state with its next step, for its status, page and hooks.

    A value may have the name of an argument. The function still gets the argument as it was.
    """
    scope = current_scope("durable.set_state()")
    scope.state = codec.merge(scope.state, codec.encode(values, "the values of set_state()"))


def now() -> datetime:
    """Return the time of the latest event: the run's start, or the end of its latest step.

    That is when a job or a child ended, a sleep or a timeout was due, or a signal was sent, however
    much later a worker saw it. A retry or a rewind moves it to that moment. It never goes back. A
    child begins at its parent's time, or later if it waited for room in a gather.
    """
    return current_scope("durable.now()").now


def uuid() -> UUID:
    """Return a new UUID at each call, and the same ones in a replay. Do not use it as a secret."""
    return UUID(int=current_scope("durable.uuid()").generator("uuid").getrandbits(128), version=4)


def random() -> Random:
    """Return the run's own `random.Random`, which gives the same values in a replay."""
    return current_scope("durable.random()").generator("random")


def is_replaying() -> bool:
    """Return whether this code has run before, or only runs on trial. Use it to log a line once."""
    scope = current_scope("durable.is_replaying()")
    return scope.is_replaying or scope.is_silent


def patched(name: str) -> bool:
    """Return False in runs that had passed this point before it was added, and True in others."""
    scope = current_scope("durable.patched()")
    return scope.patches.setdefault(valid_name(name, "A patch's name"), not scope.is_replaying)


# Turning what is awaited into a step


def step_for(awaitable: Awaitable[Any], defaults: Defaults) -> tuple[str, str]:
    """Return the step as a node of a definition, and the arguments that it is started with."""
    arguments = awaitable._encoded
    match awaitable:
        case JobCall():
            return _job_step(awaitable.function, defaults), arguments
        case WorkflowCall():
            return _workflow_step(awaitable.builder), arguments
        case Gathering():
            return _gather_step(awaitable, defaults)
        case _Racing(racers):
            steps = [read_node(step_for(each, defaults)[0]) for each in racers.values()]
            kind = Race if all(step.waits for step in steps) else RaceOfCalls
            # An answer may name the step that it is for.
            name = next((step.name for step in steps if step.takes_answers), "first")
            return write_node(kind(name, [*racers], steps, timeout=awaitable.seconds)), arguments
    assert isinstance(awaitable, _Wait)
    return write_node(awaitable.step), arguments


@lru_cache(maxsize=1024)
def task_for(function: JobFunction[..., Any], defaults: Defaults) -> JobSpec:
    return _finished(compiler.awaited_task(function), defaults)


@lru_cache(maxsize=1024)
def _finished(draft: JobSpec, defaults: Defaults) -> JobSpec:
    """This has a cache of its own, because each `.using()` makes a new job function."""
    task: JobSpec = compiler.finished(draft, dict(defaults))
    return task


@lru_cache(maxsize=1024)
def _job_step(function: JobFunction[..., Any], defaults: Defaults) -> str:
    task = task_for(function, defaults)
    return write_node(awaited.AwaitedJob(compiler.name_of(task), task))


@lru_cache(maxsize=1024)
def _workflow_step(builder: Dispatchable) -> str:
    return write_node(awaited.AwaitedWorkflow(builder.name, "", _child(builder)))


def _child(builder: Dispatchable) -> Child:
    return Child([each.content for each in builder._definitions], bool(builder.draft.function))


def _gather_step(gathering: Gathering, defaults: Defaults) -> tuple[str, str]:
    tasks, builders, items = dict[JobSpec, int](), dict[Dispatchable, int](), []
    for call in gathering.calls:
        if isinstance(call, JobCall):
            position = tasks.setdefault(task_for(call.function, defaults), len(tasks))
        else:
            position = ~builders.setdefault(call.builder, len(builders))
        items.append(f"[{position},{call._encoded}]")
    names = [*map(compiler.name_of, tasks), *(builder.name for builder in builders)]
    step = Gather(
        names[0] if len(set(names)) == 1 else "gather",
        "calls",
        list(tasks),
        RESULT,
        gathering.max_parallel,
        gathering.return_exceptions,
        failure_limit=gathering.failure_limit,
        quorum=Quorum(),
        workflows=tuple(map(_child, builders)),
    )
    return write_node(step), "\n".join(items)
