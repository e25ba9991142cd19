"""Dispatching each tick once: under the lock of the schedule's row, and in its transaction."""

import logging
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from queuety import clock
from queuety.builders.jobs import JobCall
from queuety.db import Database
from queuety.engine import schedules as stored
from queuety.engine.unit_of_work import transact
from queuety.schedules import progress, runs, tick_jobs
from queuety.schedules.targets import Target
from queuety.schedules.timetable import Timetable

if TYPE_CHECKING:
    from queuety.models import Schedule

#: The most ticks that one transaction catches up on. Each of its schedules gets at least one.
TICKS_AT_ONCE = 100
#: How soon workers look again at a schedule that has stopped, whose cause may have been repaired.
STOPPED_RETRY = timedelta(minutes=5)

logger = logging.getLogger("queuety.schedules")


class Ticking:
    """Dispatches the ticks that locked rows owe. It lives for one transaction.

    Without `runs_project_code`, a tick that needs such code is left to a job.
    """

    def __init__(self, db: Database, *, runs_project_code: bool) -> None:
        self._db = db
        self._runs_project_code = runs_project_code
        self._ticks_left = TICKS_AT_ONCE
        self._jobs = runs.JobBatch()
        self._messages: list[tuple[int, str]] = []

    def advance(self, rows: Iterable["Schedule"]) -> None:
        """Dispatch the ticks that are due, and note when to look at each schedule again."""
        for row in rows:
            self._visit(row)
        self._jobs.write()

    def _visit(self, row: "Schedule") -> None:
        now, timetable = clock.now(), progress.timetable_of(row)
        if problem := progress.damage(row):
            if problem != row.problem:
                self._messages.append((logging.ERROR, problem))
            progress.look_at(row, now + STOPPED_RETRY)
            row.problem = problem
        elif timetable is None:  # Workers that declare it know its next tick without the index.
            progress.look_at(row, None)
        else:
            progress.note_timing(timetable, row, now)
            self._advance(row, timetable, now)

    def _advance(self, row: "Schedule", timetable: Timetable, now: datetime) -> None:
        tick = progress.next_tick(timetable, row)
        while tick and tick <= now:
            if not self._take(row, timetable, tick, now, may_wait=True):
                progress.look_at(row, None)
                row.buffered = True
                return
            tick = progress.next_tick(timetable, row)
            if self._ticks_left <= 0:
                break
        # One that is still behind goes to the back of the line, so that it delays no other.
        progress.look_at(row, tick and max(tick, now))

    def close_timing(self, row: "Schedule", timetable: Timetable, now: datetime) -> None:
        """Dispatch what a timing still owes, because another is about to replace it."""
        while (tick := progress.next_tick(timetable, row)) and tick <= now:
            if self._ticks_left <= 0 or not self._take(row, timetable, tick, now, may_wait=False):
                last = progress.last_tick(timetable, row, tick, now)
                self._skip(row, _ticks(tick, last), "its timing was changed")
                break
        self._jobs.write()

    def log(self) -> None:
        """Log what was skipped or has stopped. Call this after the commit."""
        for level, message in self._messages:
            logger.log(level, "%s", message)

    def _take(
        self,
        row: "Schedule",
        timetable: Timetable,
        first: datetime,
        now: datetime,
        *,
        may_wait: bool,
    ) -> bool:
        """Dispatch or skip the first tick that is owed. Return False if it has to be buffered."""
        db, target = self._db, self._target(row)
        if may_wait and not target and tick_jobs.is_under_way(db, row):
            return False  # One at a time, so that slow ticks cannot fill the processes for hooks.
        if timetable.overlap != "allow" and self._jobs.ends_with(row):
            self._jobs.write()  # The next check reads the last run from the database.
        overlaps = timetable.overlap != "allow" and stored.last_run_is_unfinished(db, row)
        if overlaps and timetable.overlap == "buffer":
            return False
        tick = first if timetable.catch_up else progress.last_tick(timetable, row, first, now)
        if overlaps:
            self._skip(row, _ticks(first, tick), "its last run is unfinished")
        else:
            if tick > first:
                missed = f"its ticks from {_spell(first)} until the one at {_spell(tick)}"
                self._skip(row, missed, "they were missed and catch_up is off")
            if target:
                self._dispatch(row, target, tick)
            else:
                tick_jobs.queue(row, tick)
        row.done_until = tick if timetable.catch_up else now
        self._ticks_left -= 1
        return True

    def _target(self, row: "Schedule") -> Target | None:
        """Return what to dispatch, or None to leave the tick to a job."""
        try:
            return (runs.target_of if self._runs_project_code else runs.engine_target_of)(row)
        except (Exception, SystemExit):
            return None  # The job meets the same error, and is blocked until some code can run it.

    def _dispatch(self, row: "Schedule", target: Target, tick: datetime) -> None:
        db = self._db
        if not self._runs_project_code:
            # A failure here stops the schedule for a while, and loses no tick.
            if isinstance(target, JobCall):
                self._jobs.add(row, target, tick)
            else:
                runs.prepare(row, target, tick)(row)
            return
        try:
            transact(db, lambda unit: runs.prepare(row, target, tick)(row))
        except (Exception, SystemExit) as error:
            if isinstance(error, Exception) and db.is_transient(error):
                raise
            logger.exception("The schedule %s could not dispatch, and has lost a tick.", row.label)

    def _skip(self, row: "Schedule", ticks: str, reason: str) -> None:
        message = f"The schedule {row.label} skipped {ticks}, because {reason}."
        self._messages.append((logging.WARNING, message))


def _ticks(first: datetime, last: datetime) -> str:
    if first == last:
        return f"its tick at {_spell(first)}"
    return f"its ticks from {_spell(first)} to {_spell(last)}"


def _spell(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"
