"""The life of a job: how it is created, claimed, finished, retried and cancelled. No I/O."""

import json
import traceback
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import Self

from queuety import codec
from queuety.conf import settings
from queuety.db.records import UNSAVED, EventRecord, JobRecord
from queuety.durations import Seconds, duration
from queuety.exceptions import Fail, InvalidTransition, QueuetyError
from queuety.jobs import blocking, limits
from queuety.jobs.options import read_options, timeout_error
from queuety.jobs.requests import Request
from queuety.statuses import CANCELLATIONS, Cancellation, Event, JobStatus, Lane, Role
from queuety.text import printable

MESSAGE_LENGTH = 2000
TRACEBACK_LENGTH = 20_000
CRASHES_BEFORE_ISOLATION = 2
EXPIRED = "It expired before it started"
EXPIRED_AFTER_ATTEMPT = "It expired before its next attempt"
STOPPED = "Its worker was stopped"

#: True under `queuety_work --once`, which runs late workflows as if they had no deadline.
ignoring_deadlines = ContextVar("queuety_ignoring_deadlines", default=False)


class RetryLater(QueuetyError):
    """Raise this in a handler to run it again after a while, without using an attempt.

    It takes a duration: `seconds`, `minutes`, `hours` and `days`, which add up, or a `timedelta`.
    In an exception group, a `Fail` wins over it, and the longest delay counts. With any other
    exception in the group, the attempt fails, and the next one waits at least that long.
    """

    def __init__(
        self, seconds: Seconds = 0, minutes: float = 0, hours: float = 0, days: float = 0
    ) -> None:
        self.delay = duration(seconds, minutes, hours, days)
        """The time until the handler runs again, as a `timedelta`."""
        super().__init__(self.delay)


def decisive(error: BaseException) -> BaseException:
    """Return the exception that decides how an attempt ends, looking inside nested groups.

    A `Fail` wins, because no retry can mend it. `RetryLater` wins only if the group holds nothing
    else, or a real error could repeat for ever. Any other group is an ordinary failure.
    """
    members = _members(error)
    if failure := [each for each in members if isinstance(each, Fail)]:
        return failure[0]
    if all(isinstance(each, RetryLater) for each in members):
        return max(members, key=least_delay)
    return error


def least_delay(error: BaseException) -> timedelta:
    """Return the longest wait that a `RetryLater` asks for, alone or in a group."""
    postponements = [each for each in _members(error) if isinstance(each, RetryLater)]
    return max([timedelta(0), *(each.delay for each in postponements if hasattr(each, "delay"))])


def _members(error: BaseException) -> list[BaseException]:
    members, left, seen = [], [error], set()
    while left:
        if id(each := left.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, BaseExceptionGroup) and not isinstance(each, Fail | RetryLater):
            left += reversed(each.exceptions)
        else:
            members.append(each)
    return members


class Ending(Enum):
    SUCCEEDED = auto()
    FAILED = auto()
    FAILED_FOR_GOOD = auto()
    POSTPONED = auto()
    UNSTARTED = auto()
    PREPARED = auto()  # The worker only filled in its row, from its handler's options and keys.
    BLOCKED = auto()  # This code cannot run it, or cannot record it.
    INTERRUPTED = auto()  # Stopped or undone through no fault of its own.
    CRASHED = auto()  # Its process died, whether or not it was the cause.


FAILURES = (Ending.FAILED, Ending.FAILED_FOR_GOOD)
NEVER_CALLED = (Ending.UNSTARTED, Ending.PREPARED, Ending.BLOCKED)


@dataclass(slots=True, eq=False)
class Outcome:
    """The end of one attempt. `job` is the row as it was claimed, so it carries the token."""

    job: JobRecord
    ending: Ending
    error: str = ""
    traceback: str = ""
    output: str = codec.EMPTY
    #: The least time before it runs again.
    delay: timedelta = timedelta(0)
    started_at: datetime | None = None
    finished_at: datetime | None = None
    error_type: str | None = None
    prepared: JobRecord | None = None
    recorded: bool = False  # An atomic step records its own success.
    #: False if its process crashed before the handler was called.
    was_called: bool = True
    timed_out: bool = False
    #: Whether it comes from an earlier attempt, whose outcome could not be recorded then.
    is_kept: bool = False
    #: The monotonic time before which it is not to be recorded, after the database has refused it.
    retry_at: float = 0
    #: Whether its failure has been logged as an error, with the exception.
    is_logged: bool = False
    #: What a durable function has asked for next, if it went on in memory after this step.
    request: Request | None = None
    #: The workflow's whole state, if that is what the handler was given.
    state: str | None = None

    @classmethod
    def of_error(cls, job: JobRecord, ending: Ending, error: BaseException) -> Self:
        try:
            trace = "".join(traceback.format_exception(error)) if error.__traceback__ else ""
        except BaseException:
            trace = ""
        error = decisive(error)  # The traceback is still that of the whole group.
        kind = printable(f"{type(error).__module__}.{type(error).__qualname__}", MESSAGE_LENGTH)
        return cls(
            job, ending, describe(error), printable(trace, TRACEBACK_LENGTH), error_type=kind
        )

    @classmethod
    def of_timeout(cls, job: JobRecord) -> Self:
        outcome = cls.of_error(job, Ending.FAILED, timeout_error(read_options(job.options).timeout))
        outcome.timed_out = True
        return outcome

    @classmethod
    def of_block(cls, job: JobRecord, reason: object, cause: BaseException | None = None) -> Self:
        outcome = cls.of_error(job, Ending.BLOCKED, cause) if cause else cls(job, Ending.BLOCKED)
        outcome.error = printable(f"{blocking.PREFIX}{reason}", MESSAGE_LENGTH)
        return outcome

    def kept(self) -> str:
        """Return this outcome as the `result` of a blocked job, from which `of_kept` reads it."""
        kept = [self.ending.name, self.error, self.traceback, self.output]
        return blocking.KEPT + json.dumps(["UNSTARTED"] if self.ending in NEVER_CALLED else kept)

    @classmethod
    def of_kept(cls, job: JobRecord) -> Self:
        ending, *texts = map(str, json.loads((job.result or "").removeprefix(blocking.KEPT)))
        outcome = cls(job, Ending[ending], is_kept=True)
        outcome.error, outcome.traceback, outcome.output = texts or ("", "", codec.EMPTY)
        return outcome

    def must_be_logged(self, job: JobRecord) -> bool:
        """Return whether to log its error. A job that is blocked again is not logged again."""
        is_repeat = self.ending is Ending.BLOCKED and self.error == job.error_message
        return bool(self.error) and job.status is JobStatus.PROCESSING and not is_repeat

    def as_event(self, event: Event, now: datetime) -> EventRecord:
        job = self.job
        about = (job.workflow_id, event, job.step_name, job.id)
        error = (self.error, self.traceback, self.error_type)
        return EventRecord(
            UNSAVED, *about, now, *error, job.visit, self.started_at or job.started_at
        )

    @property
    def event(self) -> Event:
        """The event to log for an attempt that ended with an error."""
        if self.ending is Ending.BLOCKED:
            return Event.JOB_BLOCKED
        return Event.ATTEMPT_FAILED if self.ending in FAILURES else Event.ATTEMPT_INTERRUPTED

    def belongs_to(self, job: JobRecord) -> bool:
        """Return whether this outcome is from the job's present claim, and so may be recorded."""
        return job.token == self.job.token and job.worker_id == self.job.worker_id


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except BaseException:
        text = "(its text could not be read)"
    name = type(error).__name__
    # A cancellation's code has no colon, so that no exception can pass for one, even by its name.
    return printable(f"{name}: {text}" if text or not name.isidentifier() else name, MESSAGE_LENGTH)


def claim(job: JobRecord, worker_id: int, token: int, now: datetime) -> None:
    job.status = JobStatus.PROCESSING
    job.ready = job.gate = job.urgent_at = None
    job.attempts += 1
    job.worker_id = worker_id
    job.token = token
    job.started_at = now
    if job.attempt_log is not None:
        job.attempt_log += f"{worker_id} {now.isoformat()}\n"


def apply_outcome(job: JobRecord, outcome: Outcome, now: datetime) -> bool:
    """Leave a claimed job completed, buried or pending. Return whether its workflow must know."""
    if job.status is JobStatus.PROCESSING:
        _end_attempt(job, outcome, now)
        return True
    # It was cancelled earlier, and now its handler has stopped.
    job.token = job.worker_id = None
    if pending := job.status is JobStatus.PENDING:
        enqueue(job, now)
    return pending


def _end_attempt(job: JobRecord, outcome: Outcome, now: datetime) -> None:
    ending = outcome.ending
    job.token = job.worker_id = None
    if outcome.started_at:
        job.started_at = outcome.started_at
    if job.expires_at and (ending is Ending.SUCCEEDED or blocking.has_kept_outcome(job.result)):
        job.expires_at = None
    if job.result and ending is not Ending.BLOCKED and outcome.is_kept:
        job.result = None
    if ending is Ending.SUCCEEDED:
        job.status = JobStatus.COMPLETED
        job.finished_at = outcome.finished_at or now
        job.error_message = None
    elif ending in FAILURES:
        _use_attempt(job, outcome, now, final=is_final_failure(job, ending))
    elif ending is Ending.POSTPONED:
        _give_back(job, now + outcome.delay, now)
    elif ending in NEVER_CALLED:
        job.started_at = None
        if row := outcome.prepared:
            job.options, job.limits = row.options, row.limits
            job.queue, job.priority = row.queue, row.priority
        if job.attempt_log:
            job.attempt_log = "".join(job.attempt_log.splitlines(keepends=True)[:-1])
        _give_back(job, job.run_at, now)
        if ending is Ending.BLOCKED:
            block(job, outcome.error)
    elif outcome.was_called and read_options(job.options).at_most_once:
        bury(job, f"{outcome.error} (not run again, because max_attempts is 1)", now)
    elif ending is Ending.CRASHED and job.crashes >= CRASHES_BEFORE_ISOLATION:
        _use_attempt(job, outcome, now, final=False)
    else:
        job.crashes += ending is Ending.CRASHED
        # A hook has a process to itself already, and must not wait behind suspect steps.
        if job.crashes >= CRASHES_BEFORE_ISOLATION and not job.is_hook:
            job.lane = Lane.ALONE
        _give_back(job, now + outcome.delay if outcome.delay else job.run_at, now)


def is_final_failure(job: JobRecord, ending: Ending) -> bool:
    """Return whether a claimed job is buried if its attempt fails in this way."""
    options = read_options(job.options)
    is_retried = options.retries_errors or not job.is_hook
    return (
        ending is Ending.FAILED_FOR_GOOD or not is_retried or job.attempts >= options.max_attempts
    )


def _use_attempt(job: JobRecord, outcome: Outcome, now: datetime, *, final: bool) -> None:
    options = read_options(job.options)
    if final or job.attempts >= options.max_attempts:
        bury(job, outcome.error, now)
    else:
        job.error_message = outcome.error
        set_due(job, now + max(options.wait_after(job.attempts), outcome.delay))
        enqueue(job, now)


def _give_back(job: JobRecord, run_at: datetime, now: datetime) -> None:
    job.attempts -= 1
    set_due(job, run_at)
    enqueue(job, now)


def set_due(job: JobRecord, run_at: datetime) -> None:
    """Set when a job is due, and its place in line. Its workflow may then move that forward."""
    job.run_at, job.rank_at = run_at, rank(run_at, job.expires_at)
    job.urgent_at = turns_urgent_at(run_at, job.expires_at)


def turns_urgent_at(run_at: datetime, deadline_at: datetime | None) -> datetime | None:
    """Return when a job that is not urgent when it falls due becomes so, if it is still waiting."""
    at = deadline_at and deadline_at - timedelta(seconds=settings().urgency_window)
    return at if at and at >= run_at else None


def rank(run_at: datetime, deadline_at: datetime | None) -> datetime:
    """Return a job's place in line.

    Jobs go by the earlier of their deadline, and their due time plus the urgency window. The window
    is subtracted from both, so that a job with no deadline needs no setting and keeps its due time.
    """
    if not deadline_at:
        return run_at
    return min(run_at, deadline_at - timedelta(seconds=settings().urgency_window))


def enqueue(job: JobRecord, now: datetime) -> None:
    """Make a job pending. It is not made ready while a process may still be running it."""
    job.status = JobStatus.PENDING
    hold(job)
    if job.worker_id is None:
        if job.run_at > now:
            job.wake_at = job.run_at
        elif job.limits and (gates := limits.gates(job.limits)):
            job.gate = gates[0].id
        else:
            job.ready = True


def hold(job: JobRecord) -> None:
    job.ready = job.wake_at = job.gate = None


def block(job: JobRecord, reason: str) -> None:
    hold(job)
    job.gate, job.error_message = blocking.gate_for(job, reason), reason


def bury(job: JobRecord, reason: str, now: datetime) -> None:
    job.status = JobStatus.BURIED
    job.error_message = str(reason)
    job.finished_at, job.expires_at = now, None
    hold(job)


def refresh_attempts(job: JobRecord, now: datetime) -> None:
    """Start the count of attempts again. An attempt that is under way becomes the first."""
    if job.status is JobStatus.PROCESSING:
        job.attempts = 1
    else:
        job.status = JobStatus.PENDING
        job.attempts = 0
        set_due(job, now)
        job.finished_at = None


def new_job(
    handler: str, options: str, queue: str, priority: int, now: datetime, arguments: str
) -> JobRecord:
    place = (UNSAVED, None, 0, "", Role.JOB, Lane.SHARED)  # It is in no workflow, visit or step.
    return JobRecord(*place, handler, options, queue, priority, now, now, now, arguments=arguments)


def finish_job(job: JobRecord, outcome: Outcome, now: datetime) -> list[EventRecord]:
    """Apply an outcome to a job that has no workflow, and return the events to log."""
    was_processing = job.status is JobStatus.PROCESSING
    must_be_logged = outcome.error and outcome.must_be_logged(job)
    apply_outcome(job, outcome, now)
    if was_processing and outcome.ending is Ending.SUCCEEDED:
        job.result = None if outcome.output == "null" else outcome.output
    events = [outcome.as_event(outcome.event, now)] if must_be_logged else []
    if (
        job.status is JobStatus.PENDING
        and job.expires_at
        and job.expires_at <= max(now, job.run_at)
    ):
        return events + expire(job, now)
    return [*events, _event(job, Event.JOB_BURIED, now)] if events and job.finished_at else events


def expire(job: JobRecord, now: datetime) -> list[EventRecord]:
    """Bury a job whose next attempt could not start before its expiry."""
    reason = EXPIRED_AFTER_ATTEMPT if job.attempts or job.started_at else EXPIRED
    if job.attempts and job.error_message:
        reason = printable(
            f"{reason}. The last one failed with {job.error_message}", MESSAGE_LENGTH
        )
    bury(job, reason, now)
    return [_event(job, Event.JOB_BURIED, now)]


def is_cancelled(job: JobRecord) -> bool:
    """Return whether a job was buried without having failed.

    Release 0.1.0 gave a workflow's error to all its pending jobs, so attempts are tested too.
    """
    never_ran = job.role == Role.STEP and not job.attempts
    return job.status == JobStatus.BURIED and (never_ran or job.error_message in CANCELLATIONS)


def retry(job: JobRecord, now: datetime) -> list[EventRecord]:
    """Queue a buried job again. A cancelled job keeps the time for which it was scheduled."""
    if job.status is not JobStatus.BURIED:
        raise InvalidTransition(f"Cannot retry job {job.id}: its status is {job.status}.")
    run_at = max(job.run_at, now) if is_cancelled(job) else now
    job.error_message = None
    refresh_attempts(job, now)
    set_due(job, run_at)
    enqueue(job, now)
    return [_event(job, Event.JOB_RETRIED, now)]


def cancel(
    job: JobRecord, now: datetime, reason: Cancellation = Cancellation.BY_REQUEST
) -> list[EventRecord]:
    """Bury a job. A running handler keeps its slots until it returns. Its outcome is dropped."""
    if job.finished_at:
        raise InvalidTransition(f"Cannot cancel job {job.id}: its status is {job.status}.")
    bury(job, reason, now)
    return [_event(job, Event.JOB_CANCELLED, now)]


def _event(job: JobRecord, event: Event, now: datetime) -> EventRecord:
    return EventRecord(UNSAVED, None, event, "", job.id, now, job.error_message or "")
