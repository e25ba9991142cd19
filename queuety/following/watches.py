"""What callers wait for, and the queries that answer many of them at once."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any, ClassVar, Generic, TypeVar

from django.utils import timezone

from queuety.db import Database, activity, chunks
from queuety.db.chunks import Cursor, Page
from queuety.db.tables import Table
from queuety.exceptions import QueuetyError
from queuety.validation import no_workflow

T = TypeVar("T")

#: One poll reads snapshots for this many seconds at most, so that the next poll is not held up.
SNAPSHOT_SECONDS = 0.02


@dataclass(eq=False, kw_only=True)
class Watch(Generic[T]):
    """One request to the watcher, which is answered once. Its times are monotonic."""

    #: The seconds between polls.
    INTERVAL: ClassVar[float]

    #: When it must be answered even if nothing has happened.
    answer_at: float
    poll_at: float
    answer: "Future[T]" = field(default_factory=Future)

    def succeed(self, result: T) -> None:
        with suppress(InvalidStateError):  # The caller has gone.
            self.answer.set_result(result)

    def fail(self, error: BaseException) -> None:
        """Raise a copy of the error, so that its traceback has no frames of another caller."""
        with suppress(Exception):  # Some kinds of error cannot be copied.
            cause, error = error.__cause__ or error, copy.copy(error)
            error.__cause__ = cause
        with suppress(InvalidStateError):
            self.answer.set_exception(error)


@dataclass(frozen=True, slots=True)
class Kind(Generic[T]):
    """What differs between waiting for a workflow and waiting for a job."""

    table: Table[Any]
    read_snapshot: Callable[[Database, int], T]
    not_found: Callable[[object], QueuetyError]


@dataclass(eq=False, kw_only=True)
class EndWatch(Watch[T]):
    """Asks for the snapshot of a workflow or a job, once that has ended."""

    INTERVAL = 0.02

    kind: Kind[T]
    id: int
    #: The caller's time zone, in which a snapshot's reason gives its times.
    zone: tzinfo = field(default_factory=timezone.get_current_timezone)


@dataclass(eq=False, kw_only=True)
class StreamWatch(Watch[Page]):
    """Asks for the chunks after a cursor, once there are any or the workflow has ended."""

    INTERVAL = 0.05

    cursor: Cursor


def answer(db: Database, watches: Sequence[Watch[Any]]) -> list[Watch[Any]]:
    """Answer the watches that can be answered. Return those for which there was no time left."""
    postponed = _answer_ends(db, [watch for watch in watches if isinstance(watch, EndWatch)])
    _answer_streams(db, [watch for watch in watches if isinstance(watch, StreamWatch)])
    return postponed


def _answer_ends(db: Database, watches: list[EndWatch[Any]]) -> list[Watch[Any]]:
    now, ended = time.monotonic(), list[EndWatch[Any]]()
    for kind, alike in _grouped(watches, lambda watch: watch.kind).items():
        going_on = activity.unfinished(db, kind.table, {watch.id for watch in alike})
        # If a run has been deleted, reading its snapshot says so.
        ended += [watch for watch in alike if watch.id not in going_on]
    due = dict.fromkeys([*ended, *(watch for watch in watches if watch.answer_at <= now)])
    stop_at = time.monotonic() + SNAPSHOT_SECONDS
    postponed: list[Watch[Any]] = []
    for alike in _grouped(due, lambda w: (w.kind, w.id, id(w.zone))).values():
        if time.monotonic() > stop_at:
            postponed += alike
        else:
            _give_snapshot(db, alike)
    return postponed


def _give_snapshot(db: Database, watches: list[EndWatch[Any]]) -> None:
    """Read one snapshot for watches that ask the same. A damaged row fails only these watches."""
    first = watches[0]
    try:
        with timezone.override(first.zone):
            snapshot = first.kind.read_snapshot(db, first.id)
        # A run that has been retried since the poll saw its end is waited for again.
        ready = [w for w in watches if snapshot.finished_at or w.answer_at <= time.monotonic()]
        for watch in ready:  # Each caller may change the state that it gets.
            watch.succeed(snapshot if watch is ready[-1] else copy.deepcopy(snapshot))
    except Exception as error:
        if db.is_transient(error):
            raise
        for watch in watches:
            watch.fail(error)


def _answer_streams(db: Database, watches: list[StreamWatch]) -> None:
    now = time.monotonic()
    by_cursor = _grouped(watches, lambda watch: watch.cursor)
    for cursor, page in chunks.pages(db, by_cursor):
        for watch in by_cursor[cursor]:
            if page is None:
                watch.fail(no_workflow(cursor.workflow_id))
            elif page.chunks or page.has_ended or watch.answer_at <= now:
                watch.succeed(page)


def _grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
