"""The periodic checks: deadlines, risks, retention and schedules. `Periodic` drives each."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from queuety import clock
from queuety.conf import settings
from queuety.db import Database
from queuety.engine.deadlines import DeadlineCheck
from queuety.engine.retention import Pruning
from queuety.engine.risks import RiskCheck
from queuety.schedules.ticker import BATCH_SIZE, Ticker
from queuety.worker.maintenance.thread import RETRY_INTERVAL

PRUNE_INTERVAL = 60.0
#: Schedules are polled this often, because one may be set or resumed at any time.
SCHEDULE_INTERVAL = 1.0
#: How soon to look again at a tick that another transaction has locked.
TICK_RETRY_INTERVAL = 0.25
#: The pause after some ticks, in which the next few fall due and can share a transaction.
MIN_TICK_INTERVAL = 0.005


class Periodic(ABC):
    """A task that does one batch at a time, so that its thread's other tasks run in between."""

    #: While batches are left, it sleeps this many times the last batch's duration.
    rest = 0.0
    #: Whether it has run out of batches at least once.
    has_caught_up = False

    def __call__(self, db: Database) -> float:
        began = time.monotonic()
        if (wait := self.next_batch(db, began)) is None:
            return self.rest * (time.monotonic() - began)
        self.has_caught_up = True
        return wait

    @abstractmethod
    def next_batch(self, db: Database, now: float) -> float | None:
        """Do one batch. Return None if more are left, or else the seconds until more are due."""


class Deadlines(Periodic):
    """Calls `on_hooks` if hooks may have been queued, and `on_progress` if `record` is due."""

    def __init__(self, on_hooks: Callable[[], object], on_progress: Callable[[], object]) -> None:
        self._on_hooks = on_hooks
        self._on_progress = on_progress
        self._check: DeadlineCheck | None = None
        self._next_at = -math.inf

    @property
    def is_complete(self) -> bool:
        return bool(self._check and not self._check.has_batches and not self._check.skipped)

    def next_batch(self, db: Database, now: float) -> float | None:
        check = self._check
        if check is None or (now >= self._next_at and not check.has_batches):
            # A new check finds again whatever the last one had to skip.
            check = self._check = DeadlineCheck(db)
            self._next_at = now + settings().deadline_check_interval
            self._on_progress()
        if check.advance():
            self._on_progress()
            self._on_hooks()
        if check.has_batches:
            return None
        until_next = self._next_at - time.monotonic()
        return min(RETRY_INTERVAL, until_next) if check.skipped else until_next

    def record(self, db: Database) -> float:
        """Record the check. This is a task of its own, so that a failure delays no expiry."""
        if self._check:
            self._check.record()
        return math.inf


class Risks(Periodic):
    rest = 1  # This leaves half of the time to the workers.

    def __init__(self, on_hooks: Callable[[], object]) -> None:
        self._on_hooks = on_hooks
        self._check: RiskCheck | None = None
        self._next_at = 0.0

    def next_batch(self, db: Database, now: float) -> float | None:
        if not (check := self._check):
            check = self._check = RiskCheck(db)
            self._next_at = now + settings().deadline_check_interval
        marked = check.marked
        try:
            has_more = check.next_batch()
        except Exception as error:
            if db.is_transient(error):  # The check has ended, and its warnings must not wait.
                self._check = None
            raise
        if check.marked > marked:
            self._on_hooks()
        if has_more:
            return None
        self._check = None
        return self._next_at - time.monotonic()


class Retention(Periodic):
    rest = 4  # This limits the load on the database.
    _pruning: Pruning | None = None

    def next_batch(self, db: Database, now: float) -> float | None:
        if not (ages := settings().retention):
            return math.inf
        self._pruning = self._pruning or Pruning(db, ages, periodic=True)
        if self._pruning.next_batch():
            return None
        self._pruning = None
        return max(1.0, min(PRUNE_INTERVAL, min(ages.values()).total_seconds()))


class Schedules(Periodic):
    rest = 0.25  # This lets others write.
    _ticker: Ticker | None = None

    def next_batch(self, db: Database, now: float) -> float | None:
        ticker = self._ticker = self._ticker or Ticker(db, runs_project_code=False)
        if count := ticker.next_batch(clock.now()):
            return None if count >= BATCH_SIZE else MIN_TICK_INTERVAL
        if ticker.is_idle:
            return math.inf
        wait = (ticker.next_at - clock.now()).total_seconds() if ticker.next_at else math.inf
        is_locked = wait < now - time.monotonic()
        return TICK_RETRY_INTERVAL if is_locked else min(wait, SCHEDULE_INTERVAL)
