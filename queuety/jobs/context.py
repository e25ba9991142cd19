"""What a running handler can learn about its job."""

import math
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import IntEnum
from typing import Any
from uuid import NAMESPACE_OID, uuid5

from queuety import clock, codec
from queuety.db.records import JobRecord, StepRecord, WorkflowRecord
from queuety.exceptions import InvalidContext, InvalidValue
from queuety.handlers.typed import Converter
from queuety.jobs import artifacts
from queuety.jobs.lifecycle import ignoring_deadlines
from queuety.jobs.options import Options
from queuety.make_async import make_async
from queuety.text import brief

PROGRESS_INTERVAL = 0.5
#: A tick's time is kept under this key of the context, which steps, hooks and children inherit.
TICK_KEY = "queuety.scheduled_for"
#: The context of an SLA's hook has the SLA's name under this key.
SLA_KEY = "queuety.sla"

#: A job's id and the token of its claim.
ClaimKey = tuple[int, int | None]


class Stage(IntEnum):
    """How far an attempt has got. After a crash, it tells which jobs may have been the cause."""

    WAITING = 0
    LOADING = 1  # Its handler is being imported, or its arguments read.
    CALLED = 2


_UNWATCHED = memoryview(bytearray(1))


@dataclass(slots=True, eq=False)
class Claim:
    """A job that this process has the right to run, with its input."""

    job: JobRecord
    options: Options
    state: str
    deadline_at: datetime | None
    #: The monotonic time after which a pause, cancel or expiry may have overtaken the claim.
    start_by: float = math.inf
    #: Whether it may start, and move its workflow on, after `deadline_at`.
    ignores_deadline: bool = field(default_factory=ignoring_deadlines.get)
    unwanted: bool = False
    stopping: bool = False
    #: Updates `unwanted` and `deadline_at`. It is set if no other thread updates them.
    refresh: Callable[["Claim"], None] | None = None
    #: One byte that holds its `Stage`, in memory that the supervisor can read.
    stage: memoryview = _UNWATCHED
    #: Called just before the handler, to start its timeout.
    on_call: Callable[[], None] | None = None
    was_called: bool = False
    timed_out: bool = False
    #: Whether a transaction that it left open on another thread has been rolled back.
    left_transaction_open: bool = False
    has_ended: bool = False
    #: Whether it was claimed only to find out if this process can load it.
    is_probe: bool = False
    #: What the handler has reported and nobody has saved yet: done, total and message.
    progress: tuple[float, float | None, str] | None = None
    saved_progress: str = ""
    progress_saved_at: float = -math.inf
    chunks: list[Any] = field(default_factory=list)
    #: The paths of the artifacts that it has put in the storage.
    files: Sequence[str] = ()
    #: The whole arguments that its handler was called with, of which its job may have only part.
    arguments: str = ""
    #: What converts the result, if the handler's annotation asks for that.
    result_type: Converter | None = None
    #: For an atomic step, its workflow's row as it was at the claim, which saves reading it again.
    run: WorkflowRecord | None = None
    #: For a durable function, the last few visits before its job's own, if they have been read.
    recent_visits: list[StepRecord] | None = None

    @property
    def key(self) -> ClaimKey:
        return self.job.id, self.job.token

    @property
    def workflow_state(self) -> str | None:
        """Its input, if that is the whole state of its workflow."""
        job = self.job
        return None if job.payload or job.is_item or job.is_function else self.state


running_claim: ContextVar[Claim] = ContextVar("queuety_claim")


class Current:
    """The attempt that is running, as `queuety.current()` returns it."""

    __slots__ = ("_claim",)

    def __init__(self, claim: Claim) -> None:
        self._claim = claim

    @property
    def workflow_id(self) -> int | Any:
        """The workflow's id. It is None in a plain job, but typed so that steps need no check."""
        return self._claim.job.workflow_id

    @property
    def job_id(self) -> int:
        """The id of the job that is running."""
        return self._claim.job.id

    @property
    def handler(self) -> str:
        """The handler's dotted path."""
        return self._claim.job.handler

    @property
    def queue(self) -> str:
        """The name of the job's queue."""
        return self._claim.job.queue

    @property
    def tenant(self) -> str | None:
        """The tenant that the work was dispatched for, if any."""
        return self._claim.job.tenant or None

    @property
    def context(self) -> dict[str, Any]:
        """The dict that middleware's `on_dispatch` filled when the work was dispatched."""
        context: dict[str, Any] = codec.decode(self._claim.job.context or codec.EMPTY)
        return {key: value for key, value in context.items() if key not in (TICK_KEY, SLA_KEY)}

    @property
    def scheduled_for(self) -> datetime | None:
        """The time of the schedule's tick that dispatched the work, in UTC, or None if none did.

        It stays the same however late the work runs, in every attempt, step, hook and child.
        """
        return tick_in(self._claim.job.context)

    @property
    def sla(self) -> str | None:
        """In an SLA's `on_missed` or `on_warning`, the SLA's name. Elsewhere it is None."""
        name: str | None = codec.decode(self._claim.job.context or codec.EMPTY).get(SLA_KEY)
        return name

    @property
    def step_name(self) -> str:
        """The step's name. In a hook, it is the step at which the hook became due."""
        return self._claim.job.step_name

    @property
    def attempt(self) -> int:
        """The number of this attempt, from 1. A manual retry starts the count again."""
        return self._claim.job.attempts

    @property
    def idempotency_key(self) -> str:
        """A key to pass to outside services, so that a repeated attempt has no second effect.

        It is the same on every attempt and retry of this job. Each round of a loop has its own.
        """
        job = self._claim.job
        # With the time in it, two databases that reach the same id do not share a key.
        return str(uuid5(NAMESPACE_OID, f"queuety:{job.id}:{job.created_at.isoformat()}"))

    @property
    def deadline_at(self) -> datetime | None:
        """The deadline, or None. A child gets its parent's deadline if that is earlier."""
        return self._refreshed().deadline_at

    def time_left(self) -> timedelta | None:
        """Return the time until the deadline, which may be negative, or None if there is none."""
        deadline_at = self.deadline_at
        return deadline_at - clock.now() if deadline_at else None

    def should_stop(self) -> bool:
        """Return whether the result is no longer wanted, or the worker is shutting down."""
        return self._claim.stopping or self.is_unwanted

    @property
    def is_unwanted(self) -> bool:
        return self._refreshed().unwanted

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Report how far the handler has got, for snapshots, the admin and the command line.

        It is cheap enough to call for every row, because it is saved only a few times a second.
        """
        if not (_is_amount(done) and (total is None or _is_amount(total))):
            raise InvalidValue(f"progress takes numbers from 0, not {brief((done, total))}.")
        claim = self._claim
        claim.progress = done, total, message
        if claim.refresh and time.monotonic() > claim.progress_saved_at + PROGRESS_INTERVAL:
            claim.refresh(claim)

    @property
    def chunks(self) -> list[Any]:
        """In a generator step, all that it has yielded, in this attempt and in earlier ones."""
        return list(self._claim.chunks)

    def put_artifact(self, key: str, content: object) -> None:
        """Store bytes, a file or any value that the state could hold, apart from the state.

        `queuety.get_artifact` reads it. Putting the same key again replaces the content.
        """
        if path := artifacts.put(self._claim.job, key, content):
            self._claim.files = (*self._claim.files, path)

    aput_artifact = make_async(put_artifact)

    def _refreshed(self) -> Claim:
        if self._claim.refresh:
            self._claim.refresh(self._claim)
        return self._claim


def with_tick(context: str | None, tick: datetime) -> str:
    """Return an encoded context with the time of a schedule's tick added to it."""
    return codec.merge(context or codec.EMPTY, codec.encode({TICK_KEY: tick}))


def tick_in(context: str | None) -> datetime | None:
    return codec.decode(context).get(TICK_KEY) if context and TICK_KEY in context else None


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1e30


def current() -> Current:
    """Return the attempt that is running. Outside a handler or a hook, raise `InvalidContext`."""
    try:
        return Current(running_claim.get())
    except LookupError:
        raise InvalidContext("queuety.current() works only inside a handler or a hook.") from None
