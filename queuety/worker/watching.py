"""Telling running handlers what has become of their workflows."""

from collections.abc import Collection

from queuety.db import Database, jobs
from queuety.jobs.context import Claim
from queuety.statuses import ENDED, Role

WATCH_INTERVAL = 0.2


def refresh_claims(db: Database, claims: Collection[Claim]) -> None:
    standings = jobs.standings(db, [claim.job.id for claim in claims])
    for claim in claims:
        job = claim.job
        standing = standings.get(job.id)
        if standing is None or standing.token != job.token:
            claim.unwanted = True
        else:
            claim.unwanted = job.role is Role.STEP and standing.workflow_status in ENDED
            claim.deadline_at = standing.deadline_at
