"""The thread of a worker process that polls the database, records outcomes and feeds the pool."""

import math
import os
import time
from datetime import datetime

from queuety import clock
from queuety.db import Database, jobs, metrics
from queuety.db.backends.connection import NOTIFY_INTERVAL
from queuety.db.jobs import PollResult
from queuety.db.lines import MAX_PROBES
from queuety.db.queues import Queues
from queuety.engine import timers
from queuety.engine.claim import Capacity, Claimant
from queuety.engine.queues import QueueSelector
from queuety.engine.timers import Timer
from queuety.engine.unblocking import Unblocker
from queuety.jobs.limits import frees_a_slot
from queuety.statuses import Lane
from queuety.worker.polling.claiming import Claiming, FinishedJobs
from queuety.worker.polling.decisions import BURST_INTERVAL, RETRY_INTERVAL, Round, next_poll
from queuety.worker.running import thread_count
from queuety.worker.running.pool import Pool
from queuety.worker.running.watching import WATCH_INTERVAL, refresh_claims

#: While claims are prefetched, results wait at most this long for the last of them.
COLLECT_INTERVAL = 0.02


class Poller:
    def __init__(
        self, db: Database, pool: Pool, worker_id: int, lane: Lane, queues: Queues
    ) -> None:
        self._db = db
        self._pool = pool
        self._worker_id = worker_id
        self._lane = lane
        self._queues = queues
        self.finished = FinishedJobs(db, pool)
        self.unblocker = Unblocker(db, worker_id, lane, queues)
        self._claiming = Claiming(db, pool, self.finished)
        self._selector = QueueSelector()
        self._backlog = BacklogWatch(db, pool)
        self._busy_queues: list[str] = []
        self._poll_at = self._watch_at = self._collect_at = 0.0
        self._notified_at = -math.inf
        self._may_have_work = False
        self.poll_interval = db.POLL_INTERVAL

    @property
    def is_idle(self) -> bool:
        return not (self._pool.uncollected or self.finished.unrecorded)

    @property
    def may_claim_more(self) -> bool:
        return self._may_have_work and self._pool.room() > 0 and not self._pool.has_waiting

    def notify(self) -> None:
        """Note that there may be new work. Any thread may call this."""
        self._notified_at = time.monotonic()
        self._may_have_work = True

    def work(self, max_claims: float) -> float:
        """Do whatever is due, and return the monotonic time at which to call this again."""
        now, pool = time.monotonic(), self._pool
        pool.give_back(stale_at=now)
        if pool.has_waiting and now < self._collect_at:  # A later cycle will have a fuller batch.
            return self._collect_at
        self.unblocker.note(finished := self.finished.collect())
        if finished or now >= self._poll_at or (max_claims and self.may_claim_more):
            has_freed_slots = any(o.job.limits and frees_a_slot(o.job.limits) for o in finished)
            self._poll_at = 0  # If the poll fails, it is still due.
            self._poll_at = now + self._poll_and_work(max_claims, has_freed_slots, now)
        if max_claims and now >= self.unblocker.look_at:
            pool.add(self.unblocker.look(int(min(max(0, pool.free_threads), max_claims))))
        if now >= self._watch_at:
            self._watch_at = now + WATCH_INTERVAL
            if long_running := pool.running_since(now - WATCH_INTERVAL / 4):
                refresh_claims(self._db, long_running)
        self.finished.save_statistics(if_due=True)
        if pool.has_waiting:
            self._collect_at = time.monotonic() + COLLECT_INTERVAL
            return self._collect_at
        watch_at = self._watch_at if pool.uncollected else math.inf
        return min(self._poll_at, watch_at, self.unblocker.look_at if max_claims else math.inf)

    def _poll_and_work(self, max_claims: float, has_freed_slots: bool, now: float) -> float:
        """Poll, run a work cycle and any due timers, and return the seconds until the next poll."""
        self._may_have_work, waiting = False, len(self.finished.unrecorded)
        polled = self._poll(now)
        capacity = self._capacity(max_claims, polled)
        has_room, claimed = capacity.room > 0, 0
        if waiting or (has_room and polled.heads):
            claimed = self._claiming.run_cycle(capacity, self._selector)
        until_admission = self._admit(polled, has_freed_slots, max_claims - claimed)
        last = Round(
            claimed=claimed,
            recorded=max(0, waiting - len(self.finished.unrecorded)),
            unrecorded=len(self.finished.unrecorded),
            has_room=has_room,
            left_ready=bool(polled.heads) and not (claimed and capacity.took_all),
            was_just_notified=now < self._notified_at + NOTIFY_INTERVAL + BURST_INTERVAL,
            until_timer=min(until_admission, self._run_timers(polled)),
        )
        self._backlog.note(last.left_ready and self._lane is Lane.SHARED)
        decision = next_poll(last, self.poll_interval)
        if decision.when_there_is_room:
            self._may_have_work = True
        return decision.seconds

    def _poll(self, now: float) -> PollResult:
        polled = jobs.poll(self._db, self._lane, self._queues, self._busy_queues)
        self._busy_queues = sorted(polled.heads) or self._busy_queues[:MAX_PROBES]
        self._selector.update(polled.heads, now)
        self.unblocker.note_poll(polled.any_blocked)
        return polled

    def _capacity(self, max_claims: float, polled: PollResult) -> Capacity:
        pool = self._pool
        return Capacity(
            Claimant(self._worker_id),
            self._lane,
            self._queues,
            room=int(min(pool.room(), max_claims)),
            free_threads=pool.free_threads,
            handlers_are_quick=pool.pace.prefetch > 0,
            paused=polled.paused,
            min_priority=self._selector.min_priority,
            may_exceed_room=max_claims == math.inf,
        )

    def _admit(self, polled: PollResult, has_freed_slots: bool, max_claims: float) -> float:
        """Admit jobs if slots are due, and return the seconds until that needs another poll."""
        if self._lane is Lane.HOOKS:
            return math.inf
        seconds = _seconds_until(polled.next_admission)
        if seconds > 0 and not has_freed_slots:
            return seconds
        if self._claiming.admit(self._capacity(max_claims, polled), self._selector):
            return 0
        return seconds if seconds > 0 else RETRY_INTERVAL

    def _run_timers(self, polled: PollResult) -> float:
        """Run the timers that are due, and return the seconds until the next one needs a poll."""
        # A hook's retry must not depend on a process in which a step may hold the GIL.
        kinds = Timer.RETRIES if self._lane is Lane.HOOKS else Timer.ALL & ~Timer.LIMITS
        if (seconds := _seconds_until(timers.next_due(polled, kinds))) > 0:
            return seconds
        return 0 if timers.run_due(self._db, polled, kinds) else RETRY_INTERVAL


def _seconds_until(moment: datetime | None) -> float:
    return (moment - clock.now()).total_seconds() if moment else math.inf


class BacklogWatch:
    """Notices that a process could use more threads, so that the admin's overview can say so."""

    def __init__(self, db: Database, pool: Pool) -> None:
        self._db = db
        self._pool = pool
        #: When the present backlog was first seen, and the process's CPU time until then.
        self._began: tuple[float, float] | None = None

    def note(self, left_ready: bool) -> None:
        if not left_ready or self._pool.free_threads > 0:
            self._began = None
        elif not self._began:
            self._began = time.monotonic(), _cpu_seconds()
        elif (seconds := time.monotonic() - self._began[0]) >= thread_count.ADVICE_SECONDS:
            cpu_seconds, self._began = _cpu_seconds() - self._began[1], None
            # A handler with a timeout may be computing in another process.
            is_known = not any(each.options.timeout for each in self._pool.running_since(math.inf))
            if is_known and thread_count.would_more_threads_help(seconds, cpu_seconds):
                wanted = metrics.Cell(metrics.Series.THREADS_WANTED)
                metrics.add(self._db, {wanted: (1, 0)}, clock.now())


def _cpu_seconds() -> float:
    """Return the CPU time of this process, and of the programs that its handlers have run."""
    return sum(os.times()[:4])
