"""What the transitions ask of a step. An `output` is an encoded dict, to merge into the state."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from typing import ClassVar, NamedTuple

from queuety import codec
from queuety.db.records import HELPER_ITEM, BranchResult, JobRecord, StepRecord, WorkflowRecord
from queuety.exceptions import Mismatch
from queuety.jobs import lifecycle
from queuety.statuses import WAITING, JobStatus, WorkflowStatus
from queuety.text import brief
from queuety.workflows import slas
from queuety.workflows.context import Position, WorkflowContext
from queuety.workflows.definition import DefinitionNode, JobSpec, SlaSpec
from queuety.workflows.engine_state import EngineState
from queuety.workflows.slas import Verb

NEXT_STEP = "_next_step"
END = "<end>"
"""Return this as `_next_step`, or pass it as `on_timeout`, to complete the workflow."""
#: The output of a step that was skipped.
SKIPPED = "null"
#: The result of a condition that holds.
TRUE = "true"


class StepFailed(Exception):
    """The step cannot go on, and the workflow fails with this message."""


class OverBudget(StepFailed):
    """A limit or a budget has been passed. A durable function cannot catch this."""


class NoSuchStep(StepFailed):
    """A step has jumped to a step that the definition lacks. An upgrade can mend that."""


def holds(ctx: WorkflowContext, key: str) -> bool:
    return bool(codec.decode(ctx.state).get(key))


def jump_to(step_name: str) -> str:
    return codec.encode({NEXT_STEP: step_name})


def take_jump(ctx: WorkflowContext, output: str) -> tuple[str, int]:
    """Return the output without its `_next_step`, and the index of the step that comes next."""
    target = codec.decode(output).get(NEXT_STEP)
    output = codec.only(output, lambda key: key != NEXT_STEP)
    if target is None:
        return output, ctx.run.step_index + 1
    if target == END:
        return output, len(ctx.definition.steps)
    if not isinstance(target, str) or target not in ctx.definition.positions:
        raise NoSuchStep(
            f"{NEXT_STEP} is {brief(target)}, and there is no step of that name. If a newer "
            "version of the workflow has that step, upgrade this run and retry it"
        )
    return output, ctx.definition.positions[target]


class Edge(NamedTuple):
    target: str
    label: str = ""
    is_jump: bool = False


@dataclass(frozen=True)
class Step(DefinitionNode, ABC):
    #: Whether `prune_state_after` counts this step as one of the latest steps.
    produces: ClassVar[bool] = True
    starts_workflows: ClassVar[bool] = False
    #: Whether its time goes on waiting, rather than on jobs.
    waits: ClassVar[bool] = False
    #: Whether the step is one handler call, so that the job's result is enough to compensate it.
    is_one_call: ClassVar[bool] = False
    #: Whether it waits only for its durable function's next request.
    runs_function: ClassVar[bool] = False
    #: Whether it runs many jobs at once.
    fans_out: ClassVar[bool] = False
    #: Whether it names other workflows by id. Retention keeps those, and an export warns of them.
    names_workflows: ClassVar[bool] = False
    #: What the admin's chart calls its time, if that is not spent on jobs.
    activity: ClassVar[str] = "wait"
    #: What diagrams write on its jumps.
    jumps: ClassVar[str] = "again"

    name: str
    compensation: JobSpec | None = field(default=None, kw_only=True)
    #: A key of the state or a handler. The step is skipped unless it gives a true value.
    when: str | JobSpec | None = field(default=None, kw_only=True)
    #: The SLAs that time each visit, and the names of those that stand still meanwhile.
    timed_by: Sequence[SlaSpec] = field(default=(), kw_only=True)
    pauses: Sequence[str] = field(default=(), kw_only=True)

    @cached_property
    def undecided(self) -> "Undecided | None":
        """What takes the step's place until its condition has held, if a handler decides that."""
        if not isinstance(self.when, JobSpec):
            return None
        return Undecided(self.name, self, self.when, compensation=self.compensation)

    @property
    def function(self) -> JobSpec | None:
        """The durable function, if this step stands for one in a definition."""
        return None

    def current(self, memo: EngineState | None) -> "Step":
        """Return the step that a run is really at. A durable function gives what it awaits."""
        return self

    def enter(self, ctx: WorkflowContext) -> str | None:
        """Begin a visit, or skip the step if its condition is a key whose value is false."""
        if isinstance(self.when, str) and not holds(ctx, self.when):
            return SKIPPED
        if self.timed_by or self.pauses:
            slas.apply_steps(ctx, Verb.START, self.timed_by, self.pauses, ctx.own_time)
        return self.begin(ctx)

    def end_clocks(self, ctx: WorkflowContext, output: str, at: datetime) -> None:
        """Stop timing a visit that has ended, and let the SLAs that it paused go on."""
        has_slas = self.timed_by or self.pauses
        if has_slas and (verb := self.sla_ending(codec.decode(output).get(NEXT_STEP))):
            slas.apply_steps(ctx, verb, self.timed_by, self.pauses, at)

    def sla_ending(self, jump: object) -> Verb | None:
        """Return how the step's SLAs end, given its `_next_step`, or None if they go on."""
        return Verb.MEET

    @abstractmethod
    def begin(self, ctx: WorkflowContext) -> str | None:
        """Return the output, or arrange to be woken and return None."""

    def resume(self, ctx: WorkflowContext) -> str | None:
        """Continue after a timer, signal, awaited workflow, pause or retry. Return as `begin`."""
        return self.begin(ctx)

    def job_succeeded(self, ctx: WorkflowContext, job: JobRecord, result: str) -> str | None:
        """Return the output if the step is done. The workflow may be paused, or have ended."""
        return result

    def job_buried(self, ctx: WorkflowContext, job: JobRecord) -> str | None:
        raise StepFailed(job.error_message)

    def note_logged_failure(self, ctx: WorkflowContext) -> None:
        """Note that a job's failure was logged as an error, if the run may fail for it later."""
        return

    def catch(self, ctx: WorkflowContext, refusal: Exception) -> bool:
        """Return True to take charge of the step's failure, so that the workflow goes on."""
        return False

    def needs(self, ctx: WorkflowContext, job: JobRecord) -> bool:
        """Return whether a job that has come back unfinished should run again."""
        return True

    def job_dropped(self, ctx: WorkflowContext) -> None:
        """Go on after a job has been buried because the step no longer needs it."""
        return

    def ends_at(self, ctx: WorkflowContext) -> datetime | None:
        """Return when a wait ends, or ended, as far as is known. This consumes nothing."""
        return None

    def peek(self, ctx: WorkflowContext) -> tuple[str, datetime] | None:
        """Return the output and the time of an end that a paused run has yet to act on."""
        return None

    @property
    def parts(self) -> Sequence["Step"]:
        """The steps in a race, or else the step itself."""
        return [self]

    def is_waiting(self, run: WorkflowRecord) -> bool:
        """Return whether a run at this step is waiting for what `waiting_for` lists."""
        return run.status in WAITING

    def accepts(self, ctx: WorkflowContext, name: str, data: str) -> bool:
        """Return whether this signal could help to end the step's wait."""
        return False

    @property
    def takes_answers(self) -> bool:
        """Whether an approval or a rejection could end its wait."""
        return False

    def has_timed_out(self, ctx: WorkflowContext) -> bool:
        """Return whether a signal that is sent now would be too late for the step."""
        return False

    def was_rejected(self, ctx: WorkflowContext) -> bool:
        """Return whether a rejection is why the workflow has failed at this step."""
        return False

    @property
    def outlasts_failures(self) -> bool:
        """Whether it can go on waiting after an awaited workflow has failed."""
        return False

    def on_awaited_ended(self, ctx: WorkflowContext, ending: WorkflowStatus | None) -> bool:
        """Note that an awaited workflow has ended or is gone. Return whether to call `resume`."""
        return True

    def own_children(self, ctx: WorkflowContext) -> list[int]:
        """Return the ids of the children that are doing this step's work."""
        return []

    @property
    def needs_every_job(self) -> bool:
        """Whether the step cannot end while any of its jobs is still to run."""
        return True

    def pause(self, ctx: WorkflowContext) -> None:
        for job in ctx.unfinished_jobs():
            if not job.is_hook:  # No step would enqueue a waker job again after the pause.
                lifecycle.hold(job)

    def unpause(self, ctx: WorkflowContext) -> None:
        """Prepare to go on after a pause. `resume` is called next."""
        return

    def retry(self, ctx: WorkflowContext) -> None:
        """Prepare to go on after a failure. `resume` is called next."""
        for job in ctx.unfinished_jobs():
            lifecycle.refresh_attempts(job, ctx.now)

    def abandon(self, ctx: WorkflowContext, reason: str) -> str | None:
        """Stop, because the workflow has ended. Return the output if the step is done after all."""
        ctx.bury_pending_jobs(reason)
        return None

    def unwind(self, ctx: WorkflowContext) -> bool:
        """Queue a job that must precede the compensations, if there is one, and return True."""
        return False

    def undo(self, ctx: WorkflowContext, visit: StepRecord) -> JobRecord | None:
        """Add the job that compensates a visit to this step."""
        if not self.compensation:
            return None
        job = ctx.add_job(self.compensation)
        job.payload = visit.undo_state
        return job

    def note_restart(self, ctx: WorkflowContext, *, rewinds: bool = False) -> None:
        """Note that the run goes on after a retry or a rewind."""
        ctx.catches_up = False

    def position_of_fork(self, ctx: WorkflowContext, index: int, visit: int) -> Position:
        """Return where a copy begins that takes over from this step, at this visit."""
        return Position(index)

    def partial_output(self, state: str, results: Mapping[int, BranchResult]) -> str | None:
        """Return what the jobs that succeeded add to the state, if the step never finished."""
        return None

    def leave(self, ctx: WorkflowContext) -> None:
        """Clean up, now that the step's output has been merged."""
        return

    def waiting_for(self, state: codec.State) -> list[str | int]:
        return []

    def named_workflows(self, state: codec.State) -> Sequence[int]:
        """Return the ids of the workflows that the step names, given this state."""
        return ()

    @property
    def children(self) -> Sequence[str]:
        """The digests of the definitions that the step may start."""
        return ()

    @property
    def events(self) -> list[str]:
        """The events that an operator can send to a workflow that waits at this step."""
        return []

    @property
    def awaits(self) -> str:
        """Words for what would end the step."""
        return self.name

    def describe_wait(self, since: str, until: str) -> str | None:
        """Return a sentence for the admin on what the step waits for, if it waits for no job."""
        return None

    def item_in(self, arguments: str) -> codec.State:
        """Return the item that one of the step's jobs was given, under its list's key."""
        return {}

    def edges(self, following: str) -> list[Edge]:
        """Return the arrows that leave the step in a diagram, given the step that follows it."""
        return [Edge(following), *(Edge(to, self.jumps, True) for to in self.destinations())]

    def check(self) -> None:
        """Raise InvalidDefinition for a mistake that only the end of the chain can show."""
        return

    def destinations(self) -> list[str]:
        """Return the steps that this one may jump to, as far as the definition shows."""
        return []


@dataclass(frozen=True)
class UnreadableStep(Step):
    """Takes the place of a step that cannot be read. It can only be paused or abandoned."""

    problem: str

    def begin(self, ctx: WorkflowContext) -> str | None:
        raise Mismatch(self.problem)

    def job_succeeded(self, ctx: WorkflowContext, job: JobRecord, result: str) -> str | None:
        return self.begin(ctx)

    def accepts(self, ctx: WorkflowContext, name: str, data: str) -> bool:
        raise Mismatch(self.problem)

    def on_awaited_ended(self, ctx: WorkflowContext, ending: WorkflowStatus | None) -> bool:
        raise Mismatch(self.problem)


@dataclass(frozen=True)
class Undecided(Step):
    """Runs the handler of a step's `when`, so that no kind of step has to know about conditions."""

    step: Step
    condition: JobSpec

    def begin(self, ctx: WorkflowContext) -> str | None:
        ctx.add_job(self.condition, HELPER_ITEM)
        return None

    def resume(self, ctx: WorkflowContext) -> str | None:
        if offer_pending(ctx, ctx.unfinished_jobs()):
            return None
        if answer := ctx.rows.results(ctx.run).get(HELPER_ITEM):
            return self.step.enter(ctx) if answer.result == TRUE else SKIPPED
        return self.begin(ctx)

    def job_succeeded(self, ctx: WorkflowContext, job: JobRecord, result: str) -> str | None:
        memo = ctx.memo  # If the memo is damaged, this raises before any job counts as the answer.
        if job.item != HELPER_ITEM:  # Earlier releases began a call without noting its condition.
            return self.step.job_succeeded(ctx, job, result)
        job.result = result
        if result != TRUE:
            return SKIPPED if ctx.is_running else None
        # The step has yet to begin, so its delay or timeout does not include the condition's time.
        memo.condition_held_at_visit, ctx.run.step_started_at = ctx.run.visit, None
        return None


def offer_pending(ctx: WorkflowContext, jobs: list[JobRecord]) -> bool:
    """Let workers claim those of the jobs that are pending. Return whether there is any job."""
    for job in jobs:
        if job.status is JobStatus.PENDING:
            lifecycle.enqueue(job, ctx.now)
    return bool(jobs)


def after_start(ctx: WorkflowContext, seconds: float = 0) -> datetime:
    return (ctx.run.step_started_at or ctx.now) + timedelta(seconds=seconds)


def has_elapsed(ctx: WorkflowContext, seconds: float) -> bool:
    return has_come(ctx, after_start(ctx, seconds))


def has_come(ctx: WorkflowContext, due_at: datetime) -> bool:
    """Return whether the step ends because this time has come. If not, wake the workflow then."""
    ctx.run.wake_at = due_at if due_at > ctx.now else None
    if due_at <= ctx.now:
        ctx.moment = max(due_at, after_start(ctx))
    return due_at <= ctx.now
