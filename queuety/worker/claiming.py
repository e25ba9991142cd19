"""Turning jobs that are locked and ready into this worker's claims."""

import secrets
from datetime import datetime

from queuety.db import Database, runs
from queuety.db.records import JobRecord
from queuety.db.tables import JOBS
from queuety.jobs import outcomes
from queuety.jobs.context import Claim
from queuety.jobs.options import read_options


class Claimant:
    """Claims jobs for one worker in one transaction, under a token that is never used again."""

    def __init__(self, worker_id: int, now: datetime) -> None:
        self._worker_id = worker_id
        self._token = secrets.randbits(63)
        self._now = now

    def mark(self, job: JobRecord) -> None:
        outcomes.claim(job, self._worker_id, self._token, self._now)

    def take(self, db: Database, ready: list[JobRecord]) -> list[Claim]:
        """Jobs whose states do not fit in one batch are left for a later one."""
        claims = []
        for of_items in (False, True):
            some = [job for job in ready if job.is_item is of_items]
            inputs = runs.step_inputs(db, [job.workflow_id for job in some], of_items=of_items)
            db.delete(JOBS, [job for job in some if job.workflow_id not in inputs])
            for job in some:
                given = inputs.get(job.workflow_id)
                if given and (state := job.payload or given.state):
                    self.mark(job)
                    claims.append(Claim(job, read_options(job.options), state, given.deadline_at))
        db.save(JOBS, ready)
        return sorted(claims, key=lambda claim: -claim.job.priority)
