"""Running the transactions that claim jobs for a pool: the work cycle, and admission at limits."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from queuety.db import Database
from queuety.engine.admission import admit
from queuety.engine.claim import Capacity, Claimant
from queuety.engine.complete import record_outcomes
from queuety.engine.queues import QueueSelector
from queuety.engine.work_cycle import work_cycle
from queuety.worker.polling.decisions import start_by
from queuety.worker.polling.finished_jobs import FinishedJobs
from queuety.worker.running.pool import Pool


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
        except Exception:
            self._finished.give_back(claimant.claims)
            raise
        if claimant.claims:
            now = time.monotonic()
            moment = start_by(claimant.committing_at, now, self._commit_seconds)
            self._commit_seconds = now - claimant.committing_at
            for claim in claimant.claims:
                claim.start_by = moment
            self._pool.add(claimant.claims)
