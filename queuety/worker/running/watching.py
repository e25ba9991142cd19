"""Finding out what has become of a workflow since its job was claimed."""

import json
import time
from collections.abc import Collection

from django.db import Error

from queuety import clock
from queuety.db import Database, database, jobs, workers
from queuety.engine.complete import record_progress
from queuety.jobs.context import Claim
from queuety.statuses import ENDED, Role, WorkflowStatus
from queuety.text import printable

#: A claim must start within this long, so that none starts 100 ms after a pause, cancel or expiry.
MAX_CLAIM_AGE = 0.09
WATCH_INTERVAL = 0.2


def may_start(claim: Claim) -> bool:
    """Return whether a job may still start. An old claim is checked against the database first.

    If a deadline or an expiry is why it may not, that takes effect as the claim is given back.
    """
    if time.monotonic() >= claim.start_by and not _is_still_wanted(claim):
        return False
    job = claim.job
    has_deadline = claim.deadline_at and job.role is Role.STEP and not claim.ignores_deadline
    if not (start_before := claim.deadline_at if has_deadline else job.expires_at):
        return True
    seconds = (start_before - clock.now()).total_seconds()
    if seconds < MAX_CLAIM_AGE:  # An async handler has yet to get its turn on the event loop.
        claim.start_by = min(claim.start_by, time.monotonic() + seconds)
    return seconds > 0


def _is_still_wanted(claim: Claim) -> bool:
    db, job = database(), claim.job
    try:
        status = jobs.claim_statuses(db, [job.id]).get(job.id)
        claim.start_by = time.monotonic() + MAX_CLAIM_AGE
    except Error:
        return False
    if status is None or status.token != job.token:
        return False
    running = status.workflow_status is WorkflowStatus.RUNNING and status.visit == job.visit
    return running or job.role is not Role.STEP


def refresh_claims(db: Database, claims: Collection[Claim]) -> None:
    _save_progress(db, claims)
    statuses = jobs.claim_statuses(db, [claim.job.id for claim in claims])
    for claim in claims:
        job = claim.job
        status = statuses.get(job.id)
        if status is None or status.token != job.token:
            claim.unwanted = True
            if claim.options.atomic and claim.saved_progress and not db.in_callers_transaction:
                claim.saved_progress = ""  # It may have been saved just after an erasure.
                workers.forget_progress(db)
        else:
            passed_by = status.workflow_status in ENDED or status.visit != job.visit
            claim.unwanted = passed_by and job.role is Role.STEP
            claim.deadline_at = status.deadline_at


def _save_progress(db: Database, claims: Collection[Claim]) -> None:
    changed = []
    for claim in claims:
        report, claim.progress = claim.progress, None
        if report and not claim.unwanted:
            done, total, message = report
            claim.saved_progress = json.dumps([done, total, printable(str(message), 200)])
            claim.progress_saved_at = time.monotonic()
            changed.append(claim)
    # Progress in a handler's transaction would be unseen, and its locks could delay an expiry.
    if not changed or db.in_callers_transaction:
        return
    if reports := {c.job.id: c.saved_progress for c in changed if not c.options.atomic}:
        record_progress(db, reports)
    if len(reports) < len(changed):
        atomic = {c.job.id: c.saved_progress for c in claims if c.options.atomic}
        workers.save_progress(db, changed[0].job.worker_id or 0, atomic)
