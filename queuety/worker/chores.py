"""The supervisor's work on the database: heartbeats, recovery and the deadline check.

None of it shares a process with handlers, so none of it can be held up by one.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from queuety import clock
from queuety.conf import settings
from queuety.db import Database, jobs, tallies, workers
from queuety.db.workers import WorkerRecord
from queuety.statuses import Lane
from queuety.worker import recovery
from queuety.worker.plan import Plan, queues_of
from queuety.worker.recovery import RECONNECTION_SECONDS, Departure
from queuety.worker.routine import Routine
from queuety.workflows.check import DeadlineCheck

BEATS_PER_TIMEOUT = 6
RECOVERY_INTERVAL = 5.0
#: How soon to return to rows that were locked, and how often a drain asks whether it is done.
RETRY_INTERVAL = 0.05
TOLERATED_SKEW = 5.0

logger = logging.getLogger("queuety.worker")


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """Times here are monotonic."""

    at: float
    worker_ids: frozenset[int]
    unbroken_since: float
    #: Those that an operator wants replaced.
    restarting: frozenset[int] = frozenset()

    @property
    def is_recent(self) -> bool:
        return time.monotonic() - self.at < settings().worker_timeout / 2


class Chores(Routine):
    """The supervisor calls `enlist` and `dismiss`, and reads the rest when `ring` rings."""

    def __init__(
        self, plan: Plan, ring: Callable[[], None], may_drain: Callable[[], bool] = lambda: True
    ) -> None:
        chores = [self._beat, self._free_departed, self._check_deadlines, self._recover]
        chores.append(self._note_check)
        super().__init__(chores + [self._see_if_drained] * plan.drain, urgent=True)
        self._plan = plan
        self._ring = ring
        self._may_drain = may_drain
        self._workers: dict[int, WorkerRecord] = {}
        self._departures: deque[Departure] = deque()
        self._check: DeadlineCheck | None = None
        self._check_at = -math.inf
        self._unnoted = 0
        self._judge_after = math.inf
        self.heartbeat = Heartbeat(-math.inf, frozenset(), math.inf)
        self.lanes_with_news: deque[Lane] = deque()
        self.drained = False

    def enlist(self, worker: WorkerRecord) -> None:
        self._workers[worker.id] = worker
        self._asked.set()

    def dismiss(self, departure: Departure) -> None:
        self._departures.append(departure)
        self._asked.set()

    @property
    def _is_done(self) -> bool:
        return self._closing and not self._departures

    def do_what_is_due(self, db: Database) -> float:
        if self._workers.keys() - self.heartbeat.worker_ids:
            self._due[self._beat] = -math.inf
        if self._departures:
            self._due[self._free_departed] = -math.inf
        return super().do_what_is_due(db)

    def _beat(self, db: Database) -> float:
        timeout, began, last = settings().worker_timeout, time.monotonic(), self.heartbeat
        alive = list(self._workers.copy().values())
        restarting = workers.beat(db, alive)
        unbroken_since = last.unbroken_since
        if not last.is_recent:
            # Whatever kept this worker from the database may have kept the others from it too.
            unbroken_since = time.monotonic()
            first = last.at == -math.inf
            self._judge_after = unbroken_since + (
                min(RECONNECTION_SECONDS, timeout) if first else timeout
            )
            self._compare_clocks(db)
        self.heartbeat = Heartbeat(
            began, frozenset(w.id for w in alive), unbroken_since, restarting
        )
        self._ring()
        return timeout / BEATS_PER_TIMEOUT

    def _compare_clocks(self, db: Database) -> None:
        before, theirs, after = clock.now(), db.now(), clock.now()
        skew = max(before - theirs, theirs - after).total_seconds()
        if skew > TOLERATED_SKEW:
            logger.warning(
                "This host's clock is %.0f s %s the database's. Deadlines, delays and retries "
                "follow the host's.",
                skew,
                "ahead of" if before > theirs else "behind",
            )

    def _free_departed(self, db: Database) -> float:
        for _ in range(len(self._departures)):
            departure = self._departures[0]
            if recovery.free(db, departure):
                workers.remove(db, [departure.worker_id])
                self._workers.pop(departure.worker_id, None)
                self._departures.popleft()
            else:
                self._departures.rotate(-1)
            self._tell_of_freed_jobs(db)
        return RETRY_INTERVAL if self._departures else math.inf

    def _recover(self, db: Database) -> float:
        def is_fair() -> bool:
            return self.heartbeat.is_recent and time.monotonic() >= self._judge_after

        if is_fair() and workers.silent(db):
            recovery.give_up_on_silent_workers(db, is_fair)
        if recovery.free_orphaned_jobs(db):
            self._tell_of_freed_jobs(db)
        else:
            self._look_for_suspects(db)
        interval = min(RECOVERY_INTERVAL, settings().worker_timeout / BEATS_PER_TIMEOUT)
        until_fair = self._judge_after - time.monotonic()
        return min(interval, until_fair) if until_fair > 0 else interval

    def _tell_of_freed_jobs(self, db: Database) -> None:
        self._tell(Lane.SHARED, Lane.HOOKS)
        self._look_for_suspects(db)

    def _look_for_suspects(self, db: Database) -> None:
        if jobs.survey(db, Lane.ALONE, queues_of(Lane.ALONE, self._plan.queues)).heads:
            self._tell(Lane.ALONE)

    def _tell(self, *lanes: Lane) -> None:
        self.lanes_with_news.extend(lanes)
        self._ring()

    def _check_deadlines(self, db: Database) -> float:
        if self._closing:
            return math.inf
        check, now = self._check, time.monotonic()
        if check is None or now >= self._check_at:
            # A new check finds again whatever the last one had to skip.
            check = self._check = DeadlineCheck(db)
            self._check_at = now + settings().deadline_check_interval
            self._due[self._note_check] = -math.inf
        elif not check.has_batches:
            check.return_to_skipped()
        expired_before = check.expired
        if check.next_batch():
            self._unnoted += check.expired - expired_before
            self._due[self._note_check] = -math.inf
            self._tell(Lane.HOOKS)
        if check.has_batches:
            return 0
        until_next = self._check_at - time.monotonic()
        return min(RETRY_INTERVAL, until_next) if check.skipped else until_next

    def _note_check(self, db: Database) -> float:
        if self._check:
            tallies.note_deadline_check(db, self._unnoted, clock.now())
            self._unnoted = 0
        return math.inf

    def _see_if_drained(self, db: Database) -> float:
        checked = self._check and not self._check.has_batches and not self._check.skipped
        if (
            checked
            and self._may_drain()
            and not jobs.anything_left(db, self._plan.queues, clock.now())
        ):
            self.drained = True
            self._ring()
            return math.inf
        return RETRY_INTERVAL
