"""Freeing the jobs of processes that are gone."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from queuety import clock
from queuety.db import Database, jobs, slots, workers
from queuety.db.base import Lock
from queuety.db.records import JobRecord
from queuety.jobs.context import ClaimKey
from queuety.jobs.outcomes import STOPPED, Ending, Outcome
from queuety.workflows.settling import record

#: Someone who was not there to see an outage gives the others this long to reconnect after it.
RECONNECTION_SECONDS = 3.0

logger = logging.getLogger("queuety.worker")


@dataclass(frozen=True, slots=True)
class Departure:
    """A process that is gone, and what that means for the jobs that it held."""

    worker_id: int
    ending: Ending
    reason: str
    timed_out: frozenset[ClaimKey] = frozenset()

    @classmethod
    def stopped(cls, worker_id: int, timed_out: frozenset[ClaimKey] = frozenset()) -> Self:
        return cls(worker_id, Ending.INTERRUPTED, STOPPED, timed_out)

    @classmethod
    def crashed(
        cls, worker_id: int, how: str, timed_out: frozenset[ClaimKey] = frozenset()
    ) -> Self:
        return cls(worker_id, Ending.CRASHED, f"WorkerLost: Its process {how}", timed_out)

    def outcome_of(self, job: JobRecord) -> Outcome:
        if (job.id, job.token) in self.timed_out:
            return Outcome.of_timeout(job, Ending.FAILED)
        return Outcome(job, self.ending, self.reason)


def free(db: Database, departure: Departure) -> bool:
    """Returns False if some of its jobs were locked, so that it has to be done again."""
    held = locked = 0
    for some in jobs.held_by(db, departure.worker_id):
        held += len(some)
        locked += len(record(db, [departure.outcome_of(job) for job in some]))
    if held > locked and departure.reason:
        logger.warning("Jobs taken back: %s. %s.", held - locked, departure.reason)
    return not locked


def give_up_on_silent_workers(db: Database, is_fair: Callable[[], bool] = lambda: True) -> None:
    """`is_fair` says whether they could have been heard, and is asked once the rows are locked."""
    with db.transaction():
        silent = workers.silent(db, Lock.SKIP)
        if silent and is_fair():
            workers.remove(db, silent)
            logger.warning("Giving up on %s worker processes that have gone silent.", len(silent))


def free_orphaned_jobs(db: Database) -> bool:
    """Returns whether there were any."""
    slots.free_abandoned(db, clock.now())
    gone = workers.gone_with_jobs(db)
    for worker_id in gone:
        free(db, Departure.crashed(worker_id, "died, or lost touch with the database"))
    return bool(gone)
