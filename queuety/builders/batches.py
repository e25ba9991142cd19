"""Chains and batches: calls of job functions, run as one workflow.

The arguments go in the private state, so that the same functions share one stored definition.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, Self

from django.db.models import Model

from queuety import codec
from queuety.builders import compiler
from queuety.builders.compiler import Backoff
from queuety.builders.jobs import JobCall
from queuety.builders.workflows import WorkflowBuilder, workflow
from queuety.durations import Seconds
from queuety.exceptions import InvalidDefinition
from queuety.handlers.paths import Handler
from queuety.jobs.options import Options
from queuety.make_async import make_async
from queuety.statuses import Role
from queuety.text import brief
from queuety.validation import MAX_ITEMS, at_most
from queuety.workflows.definition import JobSpec
from queuety.workflows.hooks import HOOK_TIMEOUT
from queuety.workflows.steps.calls import Call
from queuety.workflows.steps.failure_limit import FailureLimit
from queuety.workflows.steps.fan_out import Batch
from queuety.workflows.steps.quorum import Quorum

MAX_CHAIN_LENGTH = 1000


def chain(calls: Iterable[JobCall], *, name: str = "chain") -> "JobGroup":
    """Run the calls one after another, and stop at the first that fails.

    The state has each call's result under its function's name. `name` is the workflow's.
    """
    group, advice = JobGroup(workflow(name), {}), "For more, use batch(calls, max_parallel=1)."
    for call in _valid_calls(calls, "A chain", MAX_CHAIN_LENGTH, advice):
        group = group.then(call)
    if not group.state:
        raise InvalidDefinition(f"A chain takes from 1 to {MAX_CHAIN_LENGTH:,} calls, not 0.")
    return group


def batch(
    calls: Iterable[JobCall],
    *,
    allow_failures: bool | float = False,
    max_parallel: int | None = None,
    name: str = "batch",
) -> "JobGroup":
    """Run the calls at once. The state's `results` lists what they returned, in order.

    One call that fails ends the batch, unless `allow_failures` is True, a count, or a fraction such
    as 0.01. A call whose failure is allowed has None for its result. At most `max_parallel` calls
    have a job at once, which is 1,000 by default.
    """
    advice, meter = "Use several batches, or a for_each over pages.", codec.Meter("a batch's calls")
    listed = [
        (call.function, meter.add(call._as_stored()))
        for call in _valid_calls(calls, "A batch", MAX_ITEMS, advice)
    ]
    tasks = {function: compiler.job_task(function) for function in {each for each, _ in listed}}
    distinct = sorted(set(tasks.values()), key=repr)
    positions = {function: distinct.index(task) for function, task in tasks.items()}
    limit = FailureLimit.of(allow_failures)
    step = Batch(
        "jobs",
        "_calls",
        distinct,
        "results",
        compiler.window(max_parallel),
        bool(allow_failures),
        failure_limit=limit,
        quorum=Quorum(),
    )
    items = [(positions[function], arguments) for function, arguments in listed]
    return JobGroup(workflow(name).with_step(step, None), {"_calls": items})


@dataclass(frozen=True, eq=False)
class JobGroup:
    """A chain or a batch, as `queuety.chain` and `queuety.batch` return it.

    A `follower` is a job's call, or a handler that takes the public state.
    """

    builder: WorkflowBuilder
    state: Mapping[str, Any]
    """The state that a run starts with, which has the calls' arguments under private keys."""

    @property
    def name(self) -> str:
        """The name of its workflow."""
        return self.builder.name

    def then(self, follower: JobCall | Handler, *, when: Handler | None = None) -> Self:
        """Run this next, if all has gone well so far.

        `when` skips it unless a key of the state is true, or a handler of the state returns True.
        """
        if not isinstance(follower, JobCall):
            return replace(self, builder=self.builder.then(follower, when=when))
        task, state = self._task(follower)
        step = Call(compiler.name_of(task), task)
        builder = self.builder._append(step, None, {**follower.function.options, "when": when})
        return replace(self, builder=builder, state=state)

    def on_failure(
        self,
        follower: JobCall | Handler,
        *,
        max_attempts: int | None = None,
        backoff: Backoff | None = None,
    ) -> Self:
        """Run this once for each failure, a missed deadline included."""
        return self._hook(Role.ON_FAILURE, follower, max_attempts, backoff)

    def always(
        self,
        follower: JobCall | Handler,
        *,
        max_attempts: int | None = None,
        backoff: Backoff | None = None,
    ) -> Self:
        """Run this when it ends, whether it completes, fails or is cancelled."""
        return self._hook(Role.ALWAYS, follower, max_attempts, backoff)

    def on_deadline(
        self,
        follower: JobCall | Handler,
        *,
        max_attempts: int | None = None,
        backoff: Backoff | None = None,
    ) -> Self:
        """Run this for each expiry. A call waits for neither its own queue nor its limits.

        A call keeps its `max_attempts` and its `timeout`, which is 600 s if it has none.
        """
        return self._hook(Role.ON_DEADLINE, follower, max_attempts, backoff)

    def must_complete_within(
        self, seconds: Seconds = 0, minutes: float = 0, hours: float = 0, days: float = 0
    ) -> Self:
        """Fail it if it is still running this long after its dispatch. The parts add up."""
        return replace(
            self, builder=self.builder.must_complete_within(seconds, minutes, hours, days)
        )

    def dispatch(
        self,
        *,
        deadline: datetime | timedelta | None = None,
        idempotency_key: str | None = None,
        unique_key: str | None = None,
        subject: Model | None = None,
        run_at: datetime | None = None,
    ) -> int:
        """Start it, and return its workflow's id. The arguments are those of any workflow."""
        return self.builder.dispatch(
            dict(self.state),
            deadline=deadline,
            idempotency_key=idempotency_key,
            unique_key=unique_key,
            subject=subject,
            run_at=run_at,
        )

    adispatch = make_async(dispatch)

    def _hook(
        self,
        role: Role,
        follower: JobCall | Handler,
        max_attempts: int | None,
        backoff: Backoff | None,
    ) -> Self:
        if isinstance(follower, JobCall):
            usual = follower.function.options.get("max_attempts", Options().max_attempts)
            function = follower.function.using(**compiler.retries(max_attempts, backoff, usual))
            task, state = self._task(replace(follower, function=function))
        else:
            task, state = compiler.hook(follower, HOOK_TIMEOUT, max_attempts, backoff), self.state
        return replace(self, builder=self.builder._on(role, task), state=state)

    def _task(self, call: JobCall) -> tuple[JobSpec, Mapping[str, Any]]:
        """Return a call's spec, and the state with its arguments."""
        key = f"_call_{len(self.state)}"
        return compiler.job_task(call.function, key), {**self.state, key: call._as_stored()}


def _valid_calls(calls: object, taker: str, most: int, advice: str) -> Iterator[JobCall]:
    given = calls if isinstance(calls, Iterable) else [None]
    for each in at_most(given, taker, InvalidDefinition, most, advice):
        if not isinstance(each, JobCall):
            raise InvalidDefinition(
                f"Pass a list of calls such as send_receipt.call(7), not {brief(each or calls)}."
            )
        yield each
