"""An admission that also claims the jobs that it admits, which saves a poll and a work cycle.

Even so, a slot takes longer to change hands than a quick job takes to run. So a process may claim
*followers* too: the jobs that are next at a full gate. Its pool starts a follower only in the place
of a job that was admitted with it and has ended. A follower has a slot like any job, so the limit
counts more than its capacity for a moment, and admits nobody else until enough of those slots are
free. That way crashes, cancellations and deletions need no rule of their own.
"""

import math
import time
from collections.abc import Mapping
from datetime import datetime
from itertools import takewhile

from queuety.db import Database
from queuety.db.queues import is_served, paused
from queuety.db.records import JobRecord
from queuety.engine.admission import Admission, Opening
from queuety.engine.claim import Capacity, Claimant, read_inputs
from queuety.jobs.context import Claim, Place
from queuety.jobs.limits import gates
from queuety.jobs.options import read_options


class ClaimingAdmission(Admission):
    def __init__(
        self, db: Database, capacity: Capacity, min_priority: int, followers: Mapping[int, int]
    ) -> None:
        """Jobs below `min_priority` are left to their queues. `followers` has a count by gate."""
        super().__init__(db)
        self._capacity = capacity
        self._min_priority = min_priority
        self._followers = followers
        #: Set before the commit, so that they are known even if the commit raises.
        self.claims: list[Claim] = []
        self.committing_at = math.inf

    def commit(self) -> bool:
        """Admit and claim one batch. Return whether any slot was due."""

        def work() -> bool:
            was_due = self.run() is not None
            self.committing_at = time.monotonic()
            return was_due

        return self._db.transact(work, batched=True, retried=False)

    def _followers_wanted(self, gate_id: int) -> int:
        return min(self._followers.get(gate_id, 0), max(0, self._capacity.room))

    def _claim(self, openings: list[Opening], now: datetime) -> None:
        capacity = self._capacity
        if capacity.room <= 0 or not any(each.passed for each in openings):
            return
        capacity.paused = paused(self._db)
        admitted = [job for each in openings for job in each.admitted if self._may_claim(job)]
        admitted.sort(key=lambda job: -job.priority)
        chosen = list(takewhile(capacity.admits, admitted))
        behind = [
            (each, list(takewhile(capacity.admits, self._possible_followers(each))))
            for each in openings
            if each.limit.id in self._followers and each.passed and len(chosen) == len(admitted)
        ]
        found, _ = read_inputs(self._db, chosen + [job for _, jobs in behind for job in jobs])
        claims = {claim.job.id: claim for claim in found}
        taken = [claims[job.id] for job in chosen if job.id in claims]
        for opening, followers in behind:
            # A follower must not overtake a job that has been left to its queue.
            if all(job.id in claims for job in opening.admitted):
                for job in opening.admitted:
                    claims[job.id].place = Place.HELD
                for job in takewhile(lambda job: job.id in claims, followers):
                    opening.pass_next()
                    claims[job.id].place = Place.AWAITED
                    taken.append(claims[job.id])
        claimant = Claimant(capacity.worker_id, now)
        for claim in taken:
            claimant.mark(claim.job)
        self.claims = taken

    def _may_claim(self, job: JobRecord) -> bool:
        """Return whether this process may take a job with no visit to its queue.

        A job with several gates has other slots, and a debounced job may have to be cancelled.
        Both could mean waiting for a row, which is not allowed while limits are locked.
        """
        capacity = self._capacity
        return (
            len(gates(job.limits or "")) == 1
            and not (job.unique_digest and read_options(job.options).debounce)
            and job.lane is capacity.lane
            and job.priority >= self._min_priority
            and is_served(job.queue, capacity.queues, capacity.paused)
        )

    def _possible_followers(self, opening: Opening) -> list[JobRecord]:
        limits = opening.admitted[-1].limits

        def may_follow(job: JobRecord) -> bool:
            # A rate counts starts, so the end of one job makes no room for another.
            return (
                job.limits == limits
                and self._may_claim(job)
                and not gates(limits or "")[0].per
                and not read_options(job.options).at_most_once
            )

        rest = opening.waiting[opening.passed :][: self._followers[opening.limit.id]]
        return list(takewhile(may_follow, rest))
