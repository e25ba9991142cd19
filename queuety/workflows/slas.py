"""The rules that tie SLAs' clocks to a run: which calls move them, and when a miss is told.

A run that is behind, such as a function that has not seen its signal yet, may still stop a clock at
an earlier time. Until it has caught up, no miss is told, and calls from outside are deferred.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from queuety import codec
from queuety.db.records import JobRecord, SlaResultRecord
from queuety.exceptions import InvalidTransition, InvalidValue, Mismatch
from queuety.jobs import lifecycle
from queuety.jobs.context import SLA_KEY
from queuety.statuses import FINAL, Event, JobStatus, Lane, Role, SlaStatus, WorkflowStatus
from queuety.text import spell_span
from queuety.workflows import calendars, catching_up, hooks
from queuety.workflows.clocks import Clock, read_spec
from queuety.workflows.context import WorkflowContext
from queuety.workflows.definition import SlaSpec
from queuety.workflows.start_times import time_in

if TYPE_CHECKING:
    from queuety.workflows.steps.base import Step

#: A function that catches up in the lane for hooks goes after the hooks, and before signals.
CATCH_UP_PRIORITY = -99
#: As the calendar of a change, this leaves the clock's calendar as it is.
SAME_CALENDAR = ""

#: How long a deferred call waits before the function's job is taken out of its queue.
_PATIENCE = timedelta(seconds=10)
#: How long a worker is given to record the result of a job that finished just in time.
_TIME_TO_RECORD = timedelta(seconds=5)
_ROLES = {Event.SLA_WARNING: Role.ON_SLA_WARNING, Event.SLA_MISSED: Role.ON_SLA_MISSED}


class Verb(StrEnum):
    START = auto()
    PAUSE = auto()
    RESUME = auto()
    MEET = auto()
    CANCEL = auto()
    CHANGE = auto()


class Call(NamedTuple):
    """One call of an SLA's method, in JSON's types so that it can be stored."""

    verb: str
    name: str
    at: str
    #: For a start, the `SlaSpec`. For a change, the parts of the duration and the calendar.
    detail: Any = None
    #: The visit on which the run itself made the call, so that a rewind can undo it.
    visit: int | None = None
    #: For a handler's call, the step or job and then the attempt's token, to recognise a retry.
    handler: str = ""

    @property
    def time(self) -> datetime:
        return datetime.fromisoformat(self.at)


def _apply(ctx: WorkflowContext, call: Call) -> None:
    """Make a call at its recorded time. A warning or a miss that was due by then is told first."""
    at, clock = call.time, ctx.clocks.get(call.name)
    if not clock or clock.row.ended_at:
        if call.verb == Verb.START:
            _start(ctx, call, at, clock)
    elif call.verb in (Verb.MEET, Verb.CANCEL):
        _end(ctx, clock, SlaStatus.MET if call.verb == Verb.MEET else SlaStatus.CANCELLED, at)
    elif call.verb != Verb.START:
        _settle(ctx, clock, at)
        if call.verb == Verb.CHANGE:
            _change(ctx, clock, at, *call.detail)
        elif call.verb == Verb.RESUME:
            clock.resume(at)
        elif clock.pause(at):
            clock.row.paused_on_visit = call.visit
    refresh(ctx)


def _start(ctx: WorkflowContext, call: Call, at: datetime, last: Clock | None) -> None:
    if last and last.row.ended_at:
        if at < last.row.ended_at:
            return  # The call is reported late, and the last clock was still open at its time.
        work, earlier = call.handler.rpartition(" ")[0], last.row.started_by or ""
        if call.handler != earlier and work == earlier.rpartition(" ")[0]:
            last.reopen()  # This is a retry of the handler that started the last clock.
            return
        last.row.is_latest = False
    clock = Clock.start(read_spec(call.detail), at, ctx.run.id, ctx.run.tenant)
    clock.row.visit, clock.row.started_by = call.visit, call.handler or None
    ctx.clocks[call.name], ctx.run.has_slas = clock, True
    ctx.added.append(clock.row)


def _change(
    ctx: WorkflowContext, clock: Clock, at: datetime, parts: list[float], calendar: str | None
) -> None:
    before, calendar = clock.goal, clock.spec.calendar if calendar == SAME_CALENDAR else calendar
    goal = calendars.length_of(calendars.read_calendar(calendar), *parts) if any(parts) else before
    if clock.change(goal.total_seconds(), calendar, at):
        old, new = (spell_span(each, in_days=not calendar) for each in (before, goal))
        ctx.log(Event.SLA_CHANGED, f"{clock.row.name}: {old} to {new}")
        _settle(ctx, clock, at)


def _end(ctx: WorkflowContext, clock: Clock, status: SlaStatus, at: datetime) -> None:
    _settle(ctx, clock, at - timedelta.resolution)  # One that ends as it is due is in time.
    clock.end(status, at)
    if (row := clock.row).status is not SlaStatus.CANCELLED:
        ctx.added.append(SlaResultRecord.of(row, at, row.used_microseconds))


def _settle(ctx: WorkflowContext, clock: Clock, by: datetime) -> None:
    row = clock.row
    for event in clock.settle(by):
        ctx.log(event, row.name)
        if event is Event.SLA_MISSED:
            ctx.added.append(SlaResultRecord.of(row, row.due_at or by, None))
        if hook := (clock.spec.hooks or {}).get(_ROLES[event]):
            job = ctx.add_hook(_ROLES[event], hook)
            job.context = codec.merge(job.context or codec.EMPTY, codec.encode({SLA_KEY: row.name}))


def refresh(ctx: WorkflowContext) -> None:
    """Note on the run's row when a check must look at it, and when its nearest SLA is due."""
    run, clocks = ctx.run, ctx.clocks.values()
    due = [clock.row.due_at for clock in clocks if clock.row.status is SlaStatus.RUNNING]
    calls = [call.time for call in _deferred(ctx)]
    due += [time_in(run.memo, "parents_sla_at"), *(at + _PATIENCE for at in calls)]
    run.sla_check_at = min(filter(None, [*calls, *(c.alarm_at for c in clocks)]), default=None)
    run.sla_due_at = min(filter(None, due), default=None)


def _pass_on(ctx: WorkflowContext, before: datetime | None) -> None:
    """Apply a change in the run's urgency to its jobs and children."""
    if (due_at := ctx.run.sla_due_at) != before and ctx.run.status not in FINAL:
        for child in ctx.rank_again():
            child.memo.parents_sla_at = due_at.isoformat() if due_at else ""
            child.run.memo, childs_before = child.memo.written(), child.run.sla_due_at
            refresh(child)
            _pass_on(child, childs_before)


# A run's own calls


def _apply_own(ctx: WorkflowContext, call: Call) -> None:
    """Make a call of the run itself, after the calls from outside that came before it."""
    _apply_deferred(ctx, call.time)
    _apply_or_drop(ctx, call._replace(visit=ctx.run.visit))


def apply_functions(ctx: WorkflowContext, calls: list[list[Any]], steps_taken: int) -> None:
    """Make the calls that a function has reported since its latest step, each only once.

    A function reports the same calls again after a retry, or when it asks for a step again.
    """
    made_after, made = ctx.memo.sla_calls_made or (0, 0)
    first = 0 if steps_taken > made_after else made if steps_taken == made_after else len(calls)
    ctx.memo.sla_calls_made = [steps_taken, max(first, len(calls))]
    for call in (Call(*each) for each in calls[first:]):
        if ctx.memo.first_own_visit:  # A fork starts afresh the clocks that were open.
            call = call._replace(at=max(call.time, ctx.run.created_at).isoformat())
        _apply_own(ctx, call)


def still_open(calls: list[Call]) -> list[Call]:
    """Return the calls that come after the last `meet` or `cancel` of their SLA."""
    ends = {call.name: n for n, call in enumerate(calls) if call.verb in (Verb.MEET, Verb.CANCEL)}
    return [call for n, call in enumerate(calls) if n > ends.get(call.name, -1)]


def start_with_run(ctx: WorkflowContext, at: datetime) -> None:
    for spec in ctx.definition.slas or ():
        _apply(ctx, Call(Verb.START, spec.name, at.isoformat(), spec.written))


def apply_steps(
    ctx: WorkflowContext, verb: Verb, timed: Sequence[SlaSpec], paused: Iterable[str], at: datetime
) -> None:
    """Start or end the clocks that time a step, and pause or resume those that it stops."""
    when = min(at, ctx.now).isoformat()
    for spec in timed:
        _apply_own(ctx, Call(verb, spec.name, when, spec.written))
    for name in paused:
        _apply_own(ctx, Call(Verb.PAUSE if verb is Verb.START else Verb.RESUME, name, when))


def replace_step(ctx: WorkflowContext, old: "Step", new: "Step") -> None:
    """Apply an upgrade to the current visit. SLAs that both versions have are left as they are."""
    for verb, step, other in (Verb.CANCEL, old, new), (Verb.START, new, old):
        kept = {spec.name for spec in other.timed_by}
        timed = [spec for spec in step.timed_by if spec.name not in kept]
        apply_steps(ctx, verb, timed, sorted({*step.pauses} - {*other.pauses}), ctx.now)


def end_with_run(ctx: WorkflowContext) -> None:
    """End the open clocks. Those that time the whole run are met if it has completed."""
    completed = ctx.run.status is WorkflowStatus.COMPLETED
    at = ctx.own_time if completed else ctx.run.finished_at or ctx.now
    _apply_deferred(ctx, at + timedelta.resolution)
    if _deferred(ctx):
        ctx.memo.deferred_sla_calls = []
    own = [spec.name for spec in ctx.definition.slas or ()] if completed else []
    for name, clock in ctx.clocks.items():
        if not clock.row.ended_at:
            _end(ctx, clock, SlaStatus.MET if name in own else SlaStatus.CANCELLED, at)
    refresh(ctx)


def rewind(ctx: WorkflowContext, last_visit: int) -> None:
    """Cancel the clocks that the discarded visits started, and end the pauses that they began."""
    ctx.memo.sla_calls_made = []
    for name, clock in list(ctx.clocks.items()):
        for verb, visit in (Verb.CANCEL, clock.row.visit), (Verb.RESUME, clock.row.paused_on_visit):
            if visit is not None and visit > last_visit:
                _apply_own(ctx, Call(verb, name, ctx.now.isoformat()))


# Calls from outside, and the check


def apply_from_outside(ctx: WorkflowContext, call: Call) -> None:
    """Make the call of a view, a handler or an operator, or defer it if the run is behind."""
    run = ctx.run
    if call.verb == Verb.START and run.status in FINAL:
        raise InvalidTransition(f"Cannot start an SLA of workflow {run.id}: it is {run.status}.")
    before, call = run.sla_due_at, call._replace(at=ctx.now.isoformat())
    if _is_behind(ctx, ctx.now, []):
        ctx.memo.deferred_sla_calls.append(call)
        run.has_slas = True
        refresh(ctx)
    else:
        _apply_deferred(ctx)
        if call.verb == Verb.CHANGE and call.name not in ctx.clocks:
            raise InvalidTransition(f"Workflow {run.id} has not started the SLA {call.name!r}.")
        _apply(ctx, call)
    _pass_on(ctx, before)


def preview(ctx: WorkflowContext) -> None:
    """Make the deferred calls in a context that is never written, so that a status shows them.

    A call that came after its clock was due is left out, as the run may still meet that clock.
    """
    for call in _deferred(ctx):
        due_at = (clock := ctx.clocks.get(call.name)) and clock.row.open_status and clock.row.due_at
        if not (due_at and due_at <= call.time):
            _apply_or_drop(ctx, call)


def check(ctx: WorkflowContext) -> None:
    """Tell of the warnings and misses that are due, as far as the run has caught up."""
    before, jobs = ctx.run.sla_due_at, list[JobRecord]()
    while (at := ctx.run.sla_check_at) and at <= ctx.now:
        if _is_behind(ctx, at, jobs):
            alarms = (clock.alarm_at for clock in ctx.clocks.values() if clock.alarm_at)
            if min([at + _PATIENCE, *alarms]) <= ctx.now:
                _hurry(jobs, ctx.now)
            break
        _apply_deferred(ctx, at + timedelta.resolution)
        for clock in ctx.clocks.values():
            _settle(ctx, clock, at)
        refresh(ctx)
        jobs.clear()
    _pass_on(ctx, before)


def _hurry(function_jobs: list[JobRecord], now: datetime) -> None:
    """Move jobs to the lane for hooks, so that a backlog cannot delay the alarm that reports it."""
    for job in function_jobs:
        if job.status is JobStatus.PENDING and job.lane is Lane.SHARED:
            hooks.put_in_lane(job)
            job.priority = CATCH_UP_PRIORITY
            lifecycle.enqueue(job, now)


def _is_behind(ctx: WorkflowContext, at: datetime, jobs: list[JobRecord]) -> bool:
    with suppress(Mismatch):  # A run that cannot be read does not move.
        if ctx.memo.is_looking_ahead or catching_up.is_behind(ctx, at, jobs):
            return True
        if (due_at := ctx.run.sla_check_at) and due_at <= ctx.now < due_at + _TIME_TO_RECORD:
            return catching_up.has_running_job(ctx, due_at)
    return False


def _deferred(ctx: WorkflowContext) -> list[Call]:
    with suppress(Mismatch):  # A damaged memo is reported when the run moves.
        if ctx.run.memo or ctx.read_memo:
            return [Call(*each) for each in ctx.memo.deferred_sla_calls]
    return []


def _apply_deferred(ctx: WorkflowContext, before: datetime | None = None) -> None:
    for call in _deferred(ctx):
        if before and call.time >= before:
            return
        del ctx.memo.deferred_sla_calls[0]
        _apply_or_drop(ctx, call)


def _apply_or_drop(ctx: WorkflowContext, call: Call) -> None:
    """Make a call, and only log a refusal, since an SLA never fails a run."""
    try:
        _apply(ctx, call)
    except InvalidValue as refusal:
        ctx.log(Event.SLA_CALL_DROPPED, f"{call.name}.{call.verb}(): {refusal}")
