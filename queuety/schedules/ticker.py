"""Finding the schedules that are due, and ticking them in batches.

The index has the next time of every schedule. A process also remembers the next tick of each
schedule that its own code declares, because during a deploy other workers have other timings.
"""

import logging
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from queuety import clock
from queuety.batched import batched
from queuety.db import Database, schedules
from queuety.db.schedules import Pending
from queuety.engine import schedules as stored
from queuety.engine.isolating import isolate_failures
from queuety.jobs.lifecycle import describe
from queuety.schedules import declared, progress
from queuety.schedules.ticking import STOPPED_RETRY, Ticking

if TYPE_CHECKING:
    from queuety.models import Schedule

BATCH_SIZE = 100

logger = logging.getLogger("queuety.schedules")


class Ticker:
    """Ticks the schedules with the names in `only`, or all of them.

    Without `runs_project_code`, a tick that needs such code is left to a job.
    """

    def __init__(
        self, db: Database, only: Collection[str] | None = None, *, runs_project_code: bool = True
    ) -> None:
        self._db = db
        self._uses_index = only is None
        self._runs_project_code = runs_project_code
        keys = [
            name
            for name, each in declared.schedules.items()
            if not each.problem and (only is None or name in only)
        ]
        for name in only or ():
            keys += schedules.named(db, name).exclude(target=None).values_list("key", flat=True)
        #: The next tick of each schedule that is followed without the index. None means unknown,
        #: as with a paused schedule, whose row is then read on every pass.
        self._followed: dict[str, datetime | None] = dict.fromkeys(keys)
        self._pending = Pending(None, False)

    @property
    def next_at(self) -> datetime | None:
        """The next time at which a schedule is due, as of the last batch."""
        return min(filter(None, [self._pending.next_at, *self._followed.values()]), default=None)

    @property
    def is_idle(self) -> bool:
        """Whether nothing can fall due unless a schedule is set or resumed."""
        return not self._followed and self._pending.is_empty

    def next_batch(self, until: datetime) -> int:
        """Tick some of the schedules that are due by a time. Return how many were dealt with."""
        db, keys = self._db, self._due_among_followed(until)
        if self._uses_index:
            self._pending = pending = schedules.poll(db)
            if pending.next_at and pending.next_at <= until:
                keys += schedules.due(db, until, BATCH_SIZE)
            if pending.any_buffered:
                keys += schedules.released(db, BATCH_SIZE)
        batches = batched(dict.fromkeys(keys), BATCH_SIZE)
        counts = (isolate_failures(b, self._tick, self._stop, db.is_transient) for b in batches)
        return sum(map(sum, counts))

    def tick_all(self) -> datetime | None:
        """Dispatch every tick that is due now, and return when a schedule is next due."""
        began = clock.now()
        while self.next_batch(began):
            pass
        return self.next_at

    def _due_among_followed(self, until: datetime) -> list[str]:
        db, due = self._db, []
        keys = [key for key, at in self._followed.items() if at is None or at <= until]
        rows = db.rows("Schedule").in_bulk(keys) if keys else {}
        for key in keys:
            if row := rows.get(key):
                at = self._followed[key] = self._own_time(row, until)
                due += [key] if at and at <= until else []
            else:
                stored.change(db, key, lambda new: None, create=True)
                due.append(key)
        return due

    def _own_time(self, row: "Schedule", until: datetime) -> datetime | None:
        """Return when this process has to lock a row, or None if that cannot be known yet."""
        if problem := progress.damage(row):
            return None if problem == row.problem else until
        if row.buffered:
            is_released = not (self._uses_index or stored.last_run_is_unfinished(self._db, row))
            return until if is_released else None
        if row.problem and (row.paused or (row.next_at and row.next_at > until)):
            return None
        if not (timetable := progress.timetable_of(row)):
            return None
        if not progress.first_seen_at(timetable, row):
            return until
        tick = progress.next_tick(timetable, row)
        return tick if tick is None or row.next_at else until

    def _tick(self, keys: Sequence[str]) -> int:
        """Tick schedules in one transaction, and return how many it could lock."""

        def advance(rows: list["Schedule"]) -> tuple[Ticking, int]:
            ticking = Ticking(self._db, runs_project_code=self._runs_project_code)
            ticking.advance(rows)
            return ticking, len(rows)

        ticking, count = stored.advance(self._db, keys, advance)
        ticking.log()
        return count

    def _stop(self, key: str, error: Exception) -> list[int]:
        """Stop a failing schedule for a while. Its row is not read, since that may be the fault."""
        rows = self._db.rows("Schedule").filter(key=key)
        row = rows.model(key=key, tenant=schedules.tenant_in(key))
        problem = progress.stopped(row, f"Its tick failed, and will be retried. {describe(error)}")
        if not rows.filter(problem=problem).exists():
            logger.error("%s", problem, exc_info=error)
        return [rows.update(problem=problem, next_at=clock.now() + STOPPED_RETRY, buffered=None)]
