"""The steps that a durable function awaits. Each is a builder's kind of step, given arguments.

The output of each is `{"result": ...}`, which goes to the function and not into the state.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Self

from queuety import codec
from queuety.conf import settings
from queuety.db import deleting, run_keys, workflows
from queuety.db.records import JobRecord, StepRecord
from queuety.statuses import Event, WorkflowStatus
from queuety.workflows import transitions
from queuety.workflows.context import ChildRequest, WorkflowContext
from queuety.workflows.definition import DefinitionNode, digest_of_content
from queuety.workflows.history import token_in
from queuety.workflows.steps import children, waits
from queuety.workflows.steps.base import OverBudget, Step, StepFailed, after_start
from queuety.workflows.steps.calls import Call
from queuety.workflows.steps.function import Failed, add_function_job, ask_again, make_current

RESULT = "result"
#: A function that raises an older failure than this many has it logged as an error again.
LOGGED_FAILURES_KEPT = 20


class RaceTimedOut(StepFailed):
    """A race has ended with a timeout, and not with the failure of one of its calls."""


class Awaited(Step):
    @abstractmethod
    def start(self, ctx: WorkflowContext, arguments: str) -> str | None:
        """Begin with what the function has passed. Return as `begin` does."""

    def restart(self, ctx: WorkflowContext, arguments: str, failed: StepRecord) -> str | None:
        """Start, and keep what can be kept of an earlier visit with the same arguments."""
        return self.start(ctx, arguments)

    def note_logged_failure(self, ctx: WorkflowContext) -> None:
        visits = {*ctx.memo.logged_failures, ctx.run.visit}
        ctx.memo.logged_failures = sorted(visits)[-LOGGED_FAILURES_KEPT:]

    def catch(self, ctx: WorkflowContext, refusal: Exception) -> bool:
        if not isinstance(refusal, StepFailed) or isinstance(refusal, OverBudget):
            return False
        error, at = transitions.explain(refusal), ctx.moment.astimezone(UTC).isoformat()
        make_current(ctx, Failed(self.name, self, error, at, isinstance(refusal, RaceTimedOut)))
        ctx.run.wake_at = None
        if ctx.is_running:
            add_function_job(ctx)
        return True


class AwaitedJob(Awaited, Call):
    kind = "awaited_job"

    def start(self, ctx: WorkflowContext, arguments: str) -> str | None:
        # The token lets a worker that has the function in memory know that it may go on.
        ctx.add_job(self.task, None, arguments).payload = token_in(ctx.memo.signature)
        return None

    def begin(self, ctx: WorkflowContext) -> str | None:
        return ask_again(ctx)

    def job_succeeded(self, ctx: WorkflowContext, job: JobRecord, result: str) -> str | None:
        job.result = result
        return codec.under(RESULT, result)


class AwaitedWait(Awaited):
    """Its argument, if it has one, is the moment at which it ends."""

    @abstractmethod
    def _lasting(self, seconds: float) -> Self: ...

    def ending_at(self, ctx: WorkflowContext, moment: str) -> Self:
        if not moment:
            return self
        seconds = (datetime.fromisoformat(moment) - after_start(ctx)).total_seconds()
        is_retry = any(each[0] > ctx.run.visit for each in ctx.memo.restarts)
        return self._lasting(max(0, seconds) if is_retry else seconds)  # As in `retry`.

    def start(self, ctx: WorkflowContext, arguments: str) -> str | None:
        if (step := self.ending_at(ctx, arguments)) is not self:
            make_current(ctx, step)
        return step.begin(ctx)


class AwaitedDelay(AwaitedWait, waits.Delay):
    kind = "awaited_delay"

    def _lasting(self, seconds: float) -> Self:
        return replace(self, seconds=seconds)


class AwaitedTimeout(AwaitedWait, waits.Wait):
    def _lasting(self, seconds: float) -> Self:
        return replace(self, timeout=seconds)

    def retry(self, ctx: WorkflowContext) -> None:
        super().retry(ctx)
        if self.timeout and self.timeout < 0:  # Otherwise a retry could never take a late signal.
            make_current(ctx, self._lasting(0))


@dataclass(frozen=True)
class AwaitedSignal(AwaitedTimeout, waits.WaitForSignal):
    kind = "awaited_signal"


class AwaitedDecision(AwaitedSignal, waits.WaitForDecision):
    kind = "awaited_decision"


@dataclass(frozen=True)
class AwaitedEvent(AwaitedTimeout, waits.WaitForEvent):
    """Its `key` is the event's own."""

    kind = "awaited_event"

    def _digest(self, ctx: WorkflowContext) -> str:
        return waits.event_digest(ctx.run.tenant, self.key)

    def waiting_for(self, state: codec.State) -> list[str | int]:
        return [self.key]

    @property
    def awaits(self) -> str:
        return f"the event {self.key!r}"


class ContinueAsNew(Awaited):
    """Gives the function new arguments, and has replays begin after this step."""

    kind = "continue_as_new"

    def start(self, ctx: WorkflowContext, arguments: str) -> str | None:
        state = arguments
        if ctx.memo.has_set_state:  # This step's record keeps those values for rewinds and forks.
            old = workflows.input_at(ctx.rows.db, ctx.run.id, ctx.run.visit)
            replaced = {*codec.keys(old), *codec.keys(arguments)}
            kept = codec.only(ctx.state, lambda key: key not in replaced)
            state, ctx.memo.set_keys = codec.merge(arguments, kept), codec.keys(kept)
        transitions.check_state_budget(ctx, len(state))
        ctx.set_state(state)
        ctx.log(Event.WORKFLOW_CONTINUED).encoded_state = arguments
        ctx.memo.start_anew(ctx.run.visit + 1, ctx.moment.astimezone(UTC).isoformat())
        if (age := settings().retention.get(WorkflowStatus.COMPLETED)) is not None:
            deleting.delete_early_history(ctx.rows.db, ctx.run.id, ctx.now - age)
        if (age := settings().retention.get("events")) is not None:
            run_keys.forget_signals(ctx.rows.db, ctx.run.id, ctx.now - age)
        return codec.EMPTY

    def begin(self, ctx: WorkflowContext) -> str | None:
        return ask_again(ctx)


@dataclass(frozen=True)
class Child(DefinitionNode):
    """A workflow that a function calls. No stored definition names it, so it carries its own."""

    kind = "child"
    #: Its definition, followed by those of all the workflows that it may start.
    definitions: Sequence[str]
    is_function: bool

    @cached_property
    def _by_digest(self) -> dict[str, str]:
        return {digest_of_content(content): content for content in self.definitions}

    def request(self, ctx: WorkflowContext, states: list[str]) -> ChildRequest:
        if ctx.memo.depth >= children.MAX_NESTING:
            raise OverBudget(
                f"Its children would be nested more than {children.MAX_NESTING} levels deep. "
                "Run them one after another, or use a loop"
            )
        ctx.rows.keep_definitions(self._by_digest)
        digest, size = next(iter(self._by_digest)), sum(map(len, states))
        depth = ctx.memo.depth + 1
        return children.request_for(ctx, digest, len(states), size, lambda: states, depth)

    def result_in(self, final_state: str) -> str:
        return codec.pick(final_state, RESULT) if self.is_function else final_state


@dataclass(frozen=True)
class AwaitedWorkflow(Awaited, children.RunWorkflow):
    kind = "awaited_workflow"
    workflow: Child

    def start(self, ctx: WorkflowContext, arguments: str) -> str | None:
        if ctx.memo.rewound_child:
            return self.begin(ctx)
        if ctx.rows.workload.is_full:
            return ask_again(ctx)
        ctx.memo.child_is_unsettled = False
        ctx.child_request = self.workflow.request(ctx, [arguments])
        return None

    def restart(self, ctx: WorkflowContext, arguments: str, failed: StepRecord) -> str | None:
        ctx.memo.child = codec.decode(failed.encoded_output).get("child")
        self.retry(ctx)
        return self.resume(ctx)

    def _depth_of_child(self, ctx: WorkflowContext) -> int:
        return ctx.memo.depth + 1

    def _start_child(self, ctx: WorkflowContext) -> str | None:
        return ask_again(ctx)

    def _output(self, final_state: str) -> str:
        return codec.under(RESULT, self.workflow.result_in(final_state))
