"""The outcomes that a process has collected from its pool, until they are recorded and counted."""

import time

from queuety.db import Database
from queuety.engine.metrics import Statistics
from queuety.jobs.context import Claim
from queuety.jobs.lifecycle import NEVER_CALLED, Ending, Outcome
from queuety.worker.running.pool import Pool
from queuety.worker.running.reporting import Progress

STATISTICS_INTERVAL = 2.0


class FinishedJobs:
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

    def give_back(self, claims: list[Claim]) -> None:
        """Give back claims whose commit has raised. If it did not go through, that is ignored."""
        self.unrecorded += [Outcome(claim.job, Ending.UNSTARTED) for claim in claims]

    def save_statistics(self, *, if_due: bool = False) -> None:
        if (now := time.monotonic()) >= self._save_at or not if_due:
            self._save_at = now + STATISTICS_INTERVAL
            self._statistics.save(self._db)
