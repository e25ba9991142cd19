"""Tenants take turns in a line, within each priority, and urgent work has every other turn.

A line's index has each tenant's jobs together, and so has the index of its urgent jobs. So a turn
is one read that starts after the tenant who was served last, and its cost does not depend on
anybody's backlog.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from queuety import clock
from queuety.conf import settings
from queuety.db import Database
from queuety.db.backends.base import Lock
from queuety.db.lines import Lines, is_urgent, last_completed, newly_urgent
from queuety.db.records import JobRecord
from queuety.db.tables import JOBS
from queuety.statuses import JobStatus

#: A batch is divided into this many turns. Each is a statement, and a few milliseconds of work.
TURNS = 8
#: A claim updates the urgency of at most this many jobs at a time.
MAX_RERANKED = 250


class Position(NamedTuple):
    """How far the turns have got, at one priority of a line."""

    #: Who had the last ordinary turn, which takes a tenant's first jobs, urgent or not.
    tenant: str | None = None
    #: Who had the last urgent turn, which takes only urgent jobs.
    urgent_tenant: str | None = None
    #: How many jobs that are not urgent must be taken before the next urgent turn.
    owed: int = 0


#: The position of a line's turns, at each priority.
LastServed = dict[int, Position]


class Turn(NamedTuple):
    jobs: list[JobRecord]
    #: The most jobs that it could have had.
    size: int
    is_urgent: bool

    def record(self, last_served: LastServed) -> None:
        """Move the position on, past this turn.

        Urgent jobs count towards their half in an ordinary turn too. At most two turns are owed,
        so that a time with nothing but urgent work does not hold back urgent work later.
        """
        last, surplus = self.jobs[-1], 2 * sum(map(is_urgent, self.jobs)) - len(self.jobs)
        before = last_served.get(last.priority, Position())
        last_served[last.priority] = Position(
            before.tenant if self.is_urgent and before.tenant is not None else last.tenant,
            last.tenant if self.is_urgent else before.urgent_tenant,
            min(max(0, before.owed + surplus), 2 * self.size),
        )


def guess_last_served(db: Database, priority: int) -> LastServed:
    """Return where a new process takes up the turns, judging by the jobs that completed last.

    If each began with an urgent turn and the first tenant, short-lived processes would never reach
    the other jobs.
    """
    served = {priority: Position()}
    for job in last_completed(db, priority):
        Turn([job], 1, is_urgent(job) and not served[priority].owed).record(served)
    return served


def take_turns(
    db: Database,
    lines: Lines,
    line: object,
    priority: int,
    count: int,
    last_served: LastServed,
    lock: Lock,
    *,
    turns: int = TURNS,
    taken: Sequence[JobRecord] = (),
) -> Iterator[Turn]:
    """Yield turns that have up to `count` jobs in all, and update `last_served`.

    `priority` is the highest that is thought to be in the line. `taken` are jobs from the front of
    the line that the caller has read already. They count towards `count`, and are in no turn.
    """
    ids = [job.id for job in taken]
    size = usual_size = math.ceil(count / turns)
    # A read after the last tenant can meet only the caller's jobs, until the turns wrap around.
    may_repeat = bool(taken)
    has_urgent: dict[int, bool] = {}
    while (wanted := min(size, count - len(ids))) > 0:
        found, (last, last_urgent, owed) = [], last_served.get(priority, Position())
        if not owed and priority not in has_urgent:
            has_urgent[priority] = _has_urgent(db, lines, line, priority)
        if not owed and has_urgent[priority]:
            read = partial(lines.urgent, db, line, priority, last_urgent, ids)
            found = read(wanted, lock)
            if any(job.urgent_line != f"{lines.prefix}{line}" for job in found):
                _write(db, partial(read, MAX_RERANKED, Lock.SKIP))  # Saving corrects the column.
                found = []
            has_urgent[priority] = bool(found)
        may_repeat |= (is_urgent_turn := bool(found))
        if not found and last is not None:
            found = lines.first(db, line, wanted, lock, ids if may_repeat else (), (priority, last))
        if not found:
            if not (found := lines.first(db, line, wanted, lock, ids)):
                break
            if found[0].priority != priority:
                priority, size = found[0].priority, usual_size
                continue
            found, may_repeat = [job for job in found if job.priority == priority], True
            if found[0].tenant == last:  # No other tenant is left at this priority.
                size = count
        ids += [job.id for job in found]
        (turn := Turn(found, usual_size, is_urgent_turn)).record(last_served)
        yield turn


def make_urgent(job: JobRecord) -> None:
    """Make a job count as urgent. It goes no further ahead of its due time than that takes."""
    job.rank_at = min(job.rank_at, job.run_at - timedelta.resolution)


def _has_urgent(db: Database, lines: Lines, line: object, priority: int) -> bool:
    """Return whether an urgent turn may find jobs, having ranked those that have become urgent."""
    found = lines.urgency(db, line, priority, clock.now())
    if found.is_new:
        _write(db, partial(_rank_newly_urgent, db))
    return any(found)


def _write(db: Database, change: Callable[[], list[JobRecord]]) -> None:
    """Save the jobs that `change` locks. `--once` takes its turns outside a transaction."""
    with nullcontext() if db.in_transaction else db.transaction():
        db.save(JOBS, change())


def _rank_newly_urgent(db: Database) -> list[JobRecord]:
    now = clock.now()
    lost_by = now - timedelta(seconds=settings().urgency_window)
    for job in (jobs := newly_urgent(db, now, MAX_RERANKED)):
        if job.status is JobStatus.PENDING and job.urgent_at and job.urgent_at > lost_by:
            make_urgent(job)
        job.urgent_at = None
    return jobs
