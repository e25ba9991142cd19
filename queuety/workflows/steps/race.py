"""`durable.first`: several steps at once, of which the earliest by the recorded times wins.

The race asks each wait when it ends, which consumes nothing, and lets only the winner end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Self, cast

from queuety import codec
from queuety.db.records import UNSAVED, JobRecord, JoinRecord, WaitRecord, WorkflowRecord
from queuety.jobs import lifecycle
from queuety.statuses import ACTIVE, ENDED, FINAL, Cancellation, JobStatus, WorkflowStatus
from queuety.workflows import catching_up, commands
from queuety.workflows.context import WorkflowContext
from queuety.workflows.steps import children
from queuety.workflows.steps.awaited import (
    RESULT,
    AwaitedJob,
    AwaitedTimeout,
    AwaitedWait,
    AwaitedWorkflow,
    RaceTimedOut,
)
from queuety.workflows.steps.base import Step, StepFailed, after_start, offer_pending
from queuety.workflows.steps.function import ask_again, make_current

#: The shortest and the longest time that a race gives a call to show that it ended earlier.
_PAUSES = timedelta(milliseconds=250), timedelta(seconds=5)


@dataclass(frozen=True)
class Race(AwaitedTimeout):
    """A race of waits and sleeps. It is given a line of arguments for each, and one for itself."""

    kind = "race"
    names: Sequence[str]
    steps: Sequence[Step]
    #: The moment at which each wait ends, and then the race itself, for those that were given one.
    moments: Sequence[str] = ()

    @property
    def parts(self) -> Sequence[Step]:
        return self.steps

    def start(self, ctx: WorkflowContext, arguments: str) -> str | None:
        *given, until = arguments.split("\n")
        moments = [text * step.waits for step, text in zip(self.steps, given, strict=True)]
        race = replace(self, moments=[*moments, until])._count_from(ctx, ctx.moment)
        return race._start_calls(ctx, given)

    def _count_from(self, ctx: WorkflowContext, start: datetime) -> Self:
        ctx.run.step_started_at = start
        steps = [
            step.ending_at(ctx, moment) if isinstance(step, AwaitedWait) else step
            for step, moment in zip(self.steps, self.moments, strict=False)
        ]
        make_current(ctx, race := replace(self, steps=steps).ending_at(ctx, self.moments[-1]))
        return race

    def _start_calls(self, ctx: WorkflowContext, arguments: list[str]) -> str | None:
        return self.resume(ctx)

    def begin(self, ctx: WorkflowContext) -> str | None:
        return self.resume(ctx)

    def resume(self, ctx: WorkflowContext) -> str | None:
        (winner, at), ctx.memo.child_is_behind = self._winner(ctx), False
        if at is None or at > ctx.now:
            self._park(ctx)
            ctx.run.wake_at = at
            return None
        if not self.waits and _a_call_may_have_won(ctx, at):
            ctx.bury_pending_jobs(Cancellation.NOT_NEEDED)
            return None
        self._stop_losers(ctx, winner, at)
        ctx.moment = at
        if winner is None:
            raise RaceTimedOut(self._explain_timeout(f"the first of {', '.join(self.names)}"))
        return self._output(winner, self._result(ctx, winner))

    def _ends(self, ctx: WorkflowContext) -> dict[int, datetime]:
        return {n: at for n, step in enumerate(self.steps) if (at := step.ends_at(ctx))}

    def _winner(self, ctx: WorkflowContext) -> tuple[int | None, datetime | None]:
        """Return which step ends first as far as is known, or None for the timeout, and when."""
        start, ends = after_start(ctx), self._ends(ctx).items()
        if in_time := [(max(start, at), n) for n, at in ends if self._is_in_time(ctx, at)]:
            return min(in_time)[::-1]
        return None, None if self.timeout is None else after_start(ctx, max(0, self.timeout))

    def ends_at(self, ctx: WorkflowContext) -> datetime | None:
        return self._winner(ctx)[1]

    def peek(self, ctx: WorkflowContext) -> tuple[str, datetime] | None:
        winner, _ = self._winner(ctx)
        if winner is not None and (seen := self.steps[winner].peek(ctx)):
            return self._output(winner, codec.pick(seen[0], RESULT)), seen[1]
        return None

    def _park(self, ctx: WorkflowContext) -> None:
        for step in self.steps:
            if step.waits:
                step.begin(ctx)  # None has ended, so this only arranges to be woken.

    def _stop_losers(self, ctx: WorkflowContext, winner: int | None, at: datetime) -> None:
        for index, step in enumerate(self.steps):
            if index != winner and isinstance(step, AwaitedTimeout):
                # An answer that was sent at the very moment of the loss is not a late one.
                lasted = at - after_start(ctx) + timedelta.resolution
                replace(step, timeout=lasted.total_seconds()).close_question(ctx)

    def _result(self, ctx: WorkflowContext, winner: int) -> str:
        try:
            output = self.steps[winner].begin(ctx) or codec.EMPTY
        except StepFailed as timeout:
            raise RaceTimedOut(*timeout.args) from None
        return "null" if output == codec.EMPTY else codec.pick(output, RESULT)

    def _output(self, winner: int, result: str) -> str:
        return codec.under(RESULT, codec.listed([codec.encode(self.names[winner]), result]))

    def is_waiting(self, run: WorkflowRecord) -> bool:
        return run.status in ACTIVE

    def accepts(self, ctx: WorkflowContext, name: str, data: str) -> bool:
        return any(step.accepts(ctx, name, data) for step in self.steps)

    @property
    def takes_answers(self) -> bool:
        return any(step.takes_answers for step in self.steps)

    def has_timed_out(self, ctx: WorkflowContext) -> bool:
        return bool((at := self.ends_at(ctx)) and at <= ctx.now)

    def retry(self, ctx: WorkflowContext) -> None:
        if self.has_timed_out(ctx):  # Otherwise it would end in the same way at once.
            self._count_from(ctx, ctx.now)

    def leave(self, ctx: WorkflowContext) -> None:
        for step in self.steps:
            step.leave(ctx)

    def waiting_for(self, state: codec.State) -> list[str | int]:
        named = zip(self.names, self.steps, strict=True)
        return [each for name, step in named for each in step.waiting_for(state) or [name]]

    @property
    def awaits(self) -> str:
        named = zip(self.names, self.steps, strict=True)
        return "the first of " + ", ".join(f"{name} ({step.awaits})" for name, step in named)


class RaceOfCalls(children.Parent, Race):
    """A race that also has jobs or children.

    Its notes have the time at which each job ended and the id of each child, by the step's index.
    """

    kind = "race_of_calls"
    waits = False

    def begin(self, ctx: WorkflowContext) -> str | None:
        return ask_again(ctx)

    def _start_calls(self, ctx: WorkflowContext, arguments: list[str]) -> str | None:
        if self.ends_at(ctx) == after_start(ctx):  # Its calls would only be cancelled at once.
            return self.resume(ctx)
        if ctx.rows.workload.is_full:
            return ask_again(ctx)
        # A job that is one of several in its step reads its input from the step's join.
        ctx.added.append(JoinRecord(UNSAVED, ctx.run.id, 0, len(codec.EMPTY), codec.EMPTY))
        for index, (step, given) in enumerate(zip(self.steps, arguments, strict=True)):
            if isinstance(step, AwaitedJob):
                ctx.add_job(step.task, index, given)
            elif isinstance(step, AwaitedWorkflow):
                self._start_child(ctx, index, given)
        return self.resume(ctx)

    def _start_child(self, ctx: WorkflowContext, index: int, state: str) -> None:
        request = cast(AwaitedWorkflow, self.steps[index]).workflow.request(ctx, [state])
        children.note_started(ctx, request, started := ctx.rows.start_now(ctx, request))
        ctx.memo.notes.setdefault("children", {})[str(index)] = started.ids[0]

    def retry(self, ctx: WorkflowContext) -> None:
        """Run again the calls that failed or were cancelled. Jobs keep their idempotency keys."""
        if not ctx.join:  # It ended before any call had started.
            ctx.memo.forget_awaited_step()
            return
        ctx.memo.notes.pop("decide_at", None)
        super().retry(ctx)
        for job in ctx.unfinished_jobs():
            lifecycle.refresh_attempts(job, ctx.now)
            ctx.memo.notes.get("ended", {}).pop(str(job.item), None)
        offer_pending(ctx, ctx.unfinished_jobs())
        locked, ctx.memo.child_is_unsettled = ctx.rows.lock_others(self.own_children(ctx)), False
        for index, i in self._children(ctx).items():
            if i in locked and not children.retry(locked[i]):
                self._start_child(ctx, index, ctx.rows.first_state(locked[i].run))

    def _children(self, ctx: WorkflowContext) -> dict[int, int]:
        return {int(n): child for n, child in ctx.memo.notes.get("children", {}).items()}

    def own_children(self, ctx: WorkflowContext) -> list[int]:
        return list(self._children(ctx).values())

    def job_succeeded(self, ctx: WorkflowContext, job: JobRecord, result: str) -> str | None:
        job.result = result
        if ctx.run.status in ENDED and "ended" not in ctx.memo.notes:
            self._note_end(ctx, job)
            return self._output(job.item or 0, result)  # The function gets it as it unwinds.
        return self._note_end(ctx, job)

    def job_buried(self, ctx: WorkflowContext, job: JobRecord) -> str | None:
        return self._note_end(ctx, job)

    def _note_end(self, ctx: WorkflowContext, job: JobRecord) -> str | None:
        ctx.memo.notes.setdefault("ended", {})[str(job.item)] = ctx.moment.isoformat()
        return self.resume(ctx) if ctx.is_running else None

    def _ends(self, ctx: WorkflowContext) -> dict[int, datetime]:
        noted = ctx.memo.notes.get("ended", {})
        ends = {int(index): datetime.fromisoformat(at) for index, at in noted.items()}
        ctx.rows.lock_others(ids := self.own_children(ctx))
        outcomes = ctx.rows.outcomes_of(ids)
        for index, i in self._children(ctx).items():
            if i not in outcomes:
                ends[index] = ctx.now
            elif outcomes[i].status in ENDED:
                ends[index] = ctx.rows.last_end_of({i: outcomes[i]}) or ctx.now
        return super()._ends(ctx) | {index: min(at, ctx.now) for index, at in ends.items()}

    def _park(self, ctx: WorkflowContext) -> None:
        super()._park(ctx)
        ctx.run.status = WorkflowStatus.RUNNING
        if ids := self.own_children(ctx):
            ctx.wait_for(ids, owns=True)

    def _stop_losers(self, ctx: WorkflowContext, winner: int | None, at: datetime) -> None:
        super()._stop_losers(ctx, winner, at)
        for job in ctx.unfinished_jobs():
            if not job.finished_at:
                lifecycle.bury(job, Cancellation.NOT_NEEDED, ctx.now)
        losers = [i for index, i in self._children(ctx).items() if index != winner]
        for child in ctx.rows.lock_others(losers).values():
            if child.run.status not in FINAL:
                commands.cancel(child)

    def _result(self, ctx: WorkflowContext, winner: int) -> str:
        step = self.steps[winner]
        if isinstance(step, AwaitedJob):
            if (job := ctx.rows.results(ctx.run)[winner]).status is not JobStatus.COMPLETED:
                raise StepFailed(job.error_message)
            return job.result or "null"
        if isinstance(step, AwaitedWorkflow):
            outcome = ctx.rows.outcomes_of([i := self._children(ctx)[winner]]).get(i)
            if not outcome or outcome.status is not WorkflowStatus.COMPLETED:
                raise StepFailed(children.failure_of(i, outcome))
            return step.workflow.result_in(ctx.rows.public_states_of([i])[i])
        return super()._result(ctx, winner)

    @property
    def needs_every_job(self) -> bool:
        return False

    def unpause(self, ctx: WorkflowContext) -> None:
        offer_pending(ctx, ctx.unfinished_jobs())
        super().unpause(ctx)

    def leave(self, ctx: WorkflowContext) -> None:
        super().leave(ctx)
        ctx.memo.notes, ctx.memo.child_is_unsettled, ctx.memo.child_is_behind = {}, False, False
        if (join := ctx.join) and join.id == UNSAVED:
            ctx.added.remove(join)
        ctx.rows.drop_join(ctx.run)


def _a_call_may_have_won(ctx: WorkflowContext, at: datetime) -> bool:
    """Return whether a call may turn out to have ended by this time. If so, look again later.

    A child that is behind is awaited until it has caught up. A running job gets one pause, in which
    its worker can record that it had returned. The pause is longer after an outage.
    """
    run, ids = ctx.run, ctx.step.own_children(ctx)
    run.wake_at = ctx.now + min(max(ctx.now - at, _PAUSES[0]), _PAUSES[1])
    if catching_up.children_are_behind(ctx, ids, at, []):
        if at == ctx.now:  # That timer would never fire while a test's clock stands still.
            ctx.memo.child_is_behind = True
            ctx.added += [WaitRecord(UNSAVED, run.id, i, run.visit, owns=True) for i in ids]
        return True
    if not catching_up.has_running_job(ctx, at):
        return False
    decide_at = ctx.memo.notes.setdefault("decide_at", run.wake_at.isoformat())
    run.wake_at = datetime.fromisoformat(decide_at)
    return run.wake_at > ctx.now
