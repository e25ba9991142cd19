"""Recording a pool's outcomes and claiming its jobs: the work cycle, and admission at limits."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from queuety.db import Database
from queuety.engine.admission import admit
from queuety.engine.claim import Capacity, Claimant
from queuety.engine.complete import record_outcomes
from queuety.engine.metrics import Statistics
from queuety.engine.queues import QueueSelector
from queuety.engine.work_cycle import work_cycle
from queuety.jobs.lifecycle import NEVER_CALLED, Ending, Outcome
from queuety.worker.polling.decisions import start_by
from queuety.worker.running.pool import Pool
from queuety.worker.running.reporting import Progress

STATISTICS_INTERVAL = 2.0


class FinishedJobs:
    """The outcomes that a process has collected from its pool, until they are recorded."""

    def __init__(self, db: Database, pool: Pool) -> None:
        self._db = db
        self._pool = pool
        self._progress = Progress()
        self._statistics = Statistics()
        self._save_at = 0.0
        self.unrecorded: list[Outcome] = []
        #: How many handlers the process has run.
        self.count = 0

    def collect(self) -> list[Outcome]:
        finished = self._pool.collect()
        self.count += len([each for each in finished if each.ending not in NEVER_CALLED])
        self.unrecorded += [each for each in finished if not each.recorded]
        self._pool.cells.release(each for each in finished if each.recorded)
        self._progress.note(finished)
        self._statistics.note(finished)
        return finished

    def keep_only(self, unrecorded: list[Outcome]) -> None:
        """Note that all the other outcomes have been recorded."""
        self._pool.cells.release(set(self.unrecorded).difference(unrecorded))
        self.unrecorded = unrecorded

    def save_statistics(self, *, if_due: bool = False) -> None:
        if (now := time.monotonic()) >= self._save_at or not if_due:
            self._save_at = now + STATISTICS_INTERVAL
            self._statistics.save(self._db)


class Claiming:
    def __init__(self, db: Database, pool: Pool, finished: FinishedJobs) -> None:
        self._db = db
        self._pool = pool
        self._finished = finished
        self._commit_seconds = 0.0
        #: Whether the last cycle stopped at a job with one attempt, which is never prefetched.
        self._meets_single_attempts = False

    def run_cycle(self, capacity: Capacity, selector: QueueSelector) -> int:
        """Run a work cycle, and count its claims. If it fails, record its outcomes separately."""
        db, finished = self._db, self._finished
        if self._meets_single_attempts:
            capacity.room = max(0, min(capacity.room, capacity.free_threads + 1))
        try:
            with self._starting(capacity.claimant):
                finished.keep_only(work_cycle(db, capacity, selector, finished.unrecorded))
        except Exception as error:
            if db.is_transient(error) or not finished.unrecorded:
                raise
            finished.keep_only(record_outcomes(db, finished.unrecorded))
            return 0
        self._meets_single_attempts = capacity.was_cut_short
        return len(capacity.claimant.claims)

    def admit(self, capacity: Capacity, selector: QueueSelector) -> bool:
        """Admit jobs at limits, and claim those that it may. Return whether any slot was due."""
        # Only a higher priority goes ahead of the jobs that are ready already.
        capacity.min_priority += bool(selector)
        with self._starting(capacity.claimant):
            return admit(self._db, capacity) is not None

    @contextmanager
    def _starting(self, claimant: Claimant) -> Iterator[None]:
        """Give the pool what the block has claimed, or give that back if the block raises."""
        try:
            yield
        except Exception:  # If the commit did not go through, these outcomes are ignored.
            self._finished.unrecorded += [Outcome(c.job, Ending.UNSTARTED) for c in claimant.claims]
            raise
        if claimant.claims:
            now = time.monotonic()
            moment = start_by(claimant.committing_at, now, self._commit_seconds)
            self._commit_seconds = now - claimant.committing_at
            for claim in claimant.claims:
                claim.start_by = moment
            self._pool.add(claimant.claims)
