"""The steps at which a durable function runs, to decide what comes next.

Its definition has one step, `Function`, which a run leaves only by returning. What the function
awaits is kept in the run's memo, and takes the place of that step until it has ended.
"""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from queuety.db.records import FUNCTION_HANDLER, JobRecord, StepRecord, WorkflowRecord
from queuety.jobs import lifecycle
from queuety.jobs.lifecycle import describe
from queuety.statuses import JobStatus, Role, StepStatus
from queuety.workflows import start_times
from queuety.workflows.context import Position, WorkflowContext
from queuety.workflows.definition import Definition, JobSpec, read_node, write_node
from queuety.workflows.engine_state import EngineState
from queuety.workflows.history import rewind_mark
from queuety.workflows.steps.base import Step, UnreadableStep, offer_pending


class FunctionInput(NamedTuple):
    """The arguments of a job that runs a function. The job reads the history for itself."""

    path: str
    began_at: str
    patches: list[str]
    #: The signature and `Failed.facts` of a step that has failed, and is not in the history yet.
    failure: list[Any] | None
    #: These are as in the run's memo.
    seed: str = ""
    restarts: Sequence[list[Any]] = ()
    accepts_before: int = 0
    unwinding: Sequence[Any] = ()
    first_visit: int = 0
    has_set_state: bool = False

    @classmethod
    def of(cls, ctx: WorkflowContext) -> "FunctionInput":
        return cls.of_run(ctx.run, ctx.definition, ctx.memo)

    @classmethod
    def of_run(
        cls, run: WorkflowRecord, definition: Definition, memo: EngineState
    ) -> "FunctionInput":
        step = definition.steps[0].current(memo)
        failure = [memo.signature, *step.facts] if isinstance(step, Failed) else None
        began_at = memo.began_at or start_times.start_of(run).astimezone(UTC).isoformat()
        noted = memo.seed, memo.restarts, memo.accepts_before, memo.unwinding
        path, anew = _function_of(definition).handler, (memo.first_visit, memo.has_set_state)
        return cls(path, began_at, memo.patches, failure, *noted, *anew)

    def written(self) -> str:
        # `is_for` compares this text, and a job that 0.2.0 queued has only the first four values.
        return json.dumps(self if any(self[4:]) else self[:4])


def restart_at(visit: int, now: datetime) -> list[Any]:
    """Return an item of a memo's `restarts`."""
    return [visit, now.astimezone(UTC).isoformat(), secrets.token_hex(8)]


def _function_of(definition: Definition) -> JobSpec:
    assert definition.function
    return definition.function


def add_function_job(ctx: WorkflowContext) -> JobRecord:
    function = _function_of(ctx.definition)
    task = JobSpec(FUNCTION_HANDLER, None, "{}", function.queue, function.priority)
    job = ctx.add_job(task, None, FunctionInput.of(ctx).written())
    # The run may still be at a step that has failed, but what this job raises is the function's.
    job.step_name = ctx.definition.steps[0].name
    return job


def bury_function_jobs(ctx: WorkflowContext, reason: str) -> None:
    for job in ctx.function_jobs():
        if job.status is JobStatus.PENDING:
            lifecycle.bury(job, reason, ctx.now)


@lru_cache(maxsize=1024)
def read_step(text: str) -> Step:
    try:
        if isinstance(step := read_node(text), Step):
            return step
        raise TypeError("It has no kind")
    except Exception as error:
        problem = f"This version of queuety cannot read the awaited step. {describe(error)}."
        return UnreadableStep("", problem)


def make_current(ctx: WorkflowContext, step: Step) -> None:
    ctx.memo.awaited_step = write_node(step)


class RunsFunction(Step):
    """A step that waits for the function's next request."""

    runs_function = True

    def begin(self, ctx: WorkflowContext) -> str | None:
        add_function_job(ctx)
        return None

    def resume(self, ctx: WorkflowContext) -> str | None:
        if not offer_pending(ctx, [job for job in ctx.function_jobs() if self.is_for(ctx, job)]):
            add_function_job(ctx)
        return None

    def is_for(self, ctx: WorkflowContext, job: JobRecord) -> bool:
        """Return whether a function job was made for the run as it is now."""
        return job.visit == ctx.run.visit and job.arguments == FunctionInput.of(ctx).written()

    def pause(self, ctx: WorkflowContext) -> None:
        for job in ctx.function_jobs():
            lifecycle.hold(job)

    def abandon(self, ctx: WorkflowContext, reason: str) -> str | None:
        bury_function_jobs(ctx, reason)
        return super().abandon(ctx, reason)


@dataclass(frozen=True)
class Function(RunsFunction):
    kind = "function"
    task: JobSpec

    @property
    def function(self) -> JobSpec:
        return self.task

    def current(self, memo: EngineState | None) -> Step:
        return read_step(memo.awaited_step) if memo and memo.awaited_step else self

    def note_restart(self, ctx: WorkflowContext, *, rewinds: bool = False) -> None:
        """Have the function's time move to now, once any step that it has asked for has ended."""
        visit = ctx.run.visit + bool(ctx.memo.awaited_step)
        earlier = [each for each in ctx.memo.restarts if each[0] < visit]
        ctx.memo.restarts = [*earlier, restart_at(visit, ctx.now)]
        if rewinds:
            ctx.memo.retried_visit, ctx.memo.was_rewound = None, True

    def position_of_fork(self, ctx: WorkflowContext, index: int, visit: int) -> Position:
        given = FunctionInput.of(ctx)
        memo = EngineState(patches=given.patches, began_at=given.began_at, seed=given.seed)
        earlier = [each for each in given.restarts if each[0] < visit]
        memo.restarts, memo.first_visit = [*earlier, restart_at(visit, ctx.now)], given.first_visit
        # The copy has another id, and may have another state, so it accepts new arguments.
        memo.first_own_visit = memo.accepts_before = visit
        memo.has_set_state = given.has_set_state
        return Position(index, visit, memo.written())

    def unwind(self, ctx: WorkflowContext) -> bool:
        """Run the function again, for its `finally` blocks and the compensations that it adds."""
        run, memo = ctx.run, ctx.memo
        has_run = (
            run.visit or memo.awaited_step or (run.error_message and not run.deadline_exceeded)
        )
        if memo.has_last_undos or not has_run or (memo.has_raised and not memo.was_rewound):
            return False
        if not (memo.unwinding or memo.has_raised):
            memo.unwinding = [(run.finished_at or ctx.now).astimezone(UTC).isoformat()]
        add_function_job(ctx).role, memo.has_last_undos = Role.COMPENSATION, True
        return True

    def undo(self, ctx: WorkflowContext, visit: StepRecord) -> JobRecord | None:
        calls = [call for call in json.loads(visit.undo_state or "") if call[1]]
        ctx.memo.undos_left = (ctx.memo.undos_left or len(calls)) - 1
        spec, arguments, *_ = calls[ctx.memo.undos_left]
        return ctx.add_job(read_node(spec), None, arguments)


@dataclass(frozen=True)
class Failed(RunsFunction):
    """A step that has failed, while the function decides whether to catch that.

    Nothing is recorded until then, so that an uncaught failure is retried as any other is.
    """

    kind = "failed"
    step: Step
    error: str
    at: str
    #: Only a race sets this, since no other step can both time out and fail.
    timed_out: bool = False

    @property
    def facts(self) -> list[Any]:
        return [self.error, self.at, *[True] * self.timed_out]

    def begin(self, ctx: WorkflowContext) -> str | None:
        return ask_again(ctx)

    def own_children(self, ctx: WorkflowContext) -> list[int]:
        return self.step.own_children(ctx)

    def abandon(self, ctx: WorkflowContext, reason: str) -> str | None:
        super().abandon(ctx, reason)
        make_current(ctx, self.step)
        return self.step.abandon(ctx, reason)


@dataclass(frozen=True)
class FailedEarlier(Step):
    """Where a run has failed with the error of an earlier step, as it does after a `finally`."""

    kind = "failed_earlier"
    visit: int

    def begin(self, ctx: WorkflowContext) -> str | None:
        """Rewind to just before that step, since a retry is to run it again."""
        ctx.memo.forget_awaited_step()
        ctx.record_visit(StepStatus.REWOUND, rewind_mark(self.visit - 1, 0))
        for restart in ctx.memo.restarts[:-1]:
            if restart[0] > self.visit:
                restart[3:] = restart[3:] or [ctx.run.visit]
        ctx.run.visit += 1
        ctx.memo.retried_visit, ctx.memo.was_rewound = self.visit, True
        if ctx.memo.restarts:  # The step must get its old arguments, so time moves only after it.
            ctx.memo.restarts[-1][0] = ctx.run.visit + 1
        return ask_again(ctx)


def ask_again(ctx: WorkflowContext) -> str | None:
    """Begin the current step afresh. Its arguments are not kept, so the function must give them."""
    ctx.step.leave(ctx)
    ctx.memo.forget_awaited_step()
    ctx.run.step_started_at = ctx.now
    return ctx.step.resume(ctx)
