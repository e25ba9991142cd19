"""The work cycle: one transaction that records finished jobs and claims more."""

import math
import time
from itertools import takewhile

from queuety.db import Database
from queuety.db.backends.base import Lock
from queuety.db.lines import Lines
from queuety.db.records import JobRecord
from queuety.engine.claim import Capacity, claim_jobs
from queuety.engine.complete import complete_jobs
from queuety.engine.queues import QueueSelector
from queuety.engine.turns import TURNS
from queuety.engine.unit_of_work import UnitOfWork, transact
from queuety.jobs.lifecycle import Outcome
from queuety.workflows import urgency
from queuety.workflows.context import WorkflowContext

#: After this many steps in a row, a workflow's next job goes to the back of its queue.
MAX_STREAK = 32


def work_cycle(
    db: Database, capacity: Capacity, selector: QueueSelector, outcomes: list[Outcome]
) -> list[Outcome]:
    """Record outcomes and claim jobs. Return the outcomes whose rows were locked, to try again."""
    claimant = capacity.claimant

    def work(unit: UnitOfWork) -> list[Outcome]:
        claimant.now = unit.now
        unrecorded = complete_jobs(unit, outcomes, Lock.SKIP) if outcomes else []
        # Next steps leave some room to the queue, or one tenant's workflows could take it all.
        tenants_wait = selector.has_tenants or (selector and any(o.job.tenant for o in outcomes))
        kept = math.ceil(capacity.room / TURNS) if tenants_wait else 0
        capacity.room -= kept
        claim_next_steps(unit, capacity, selector, outcomes)
        capacity.room += kept
        unit.write(job_ids=bool(claimant.claims))
        if unit.has_made_work:
            selector.expect_new_jobs()

        lines, room = Lines.of_lane(capacity.lane), capacity.room
        if tenants_wait:  # A new tenant's job waits for this cycle, which must be short.
            room = min(room, db.ROWS_PER_STATEMENT)
        found = selector.lock(db, lines, room) if room > 0 else []
        taken = claim_jobs(db, claimant, list(takewhile(capacity.admits, found)))
        has_room = capacity.room > 0 and not capacity.was_cut_short
        capacity.took_all = has_room and not selector and len(taken) == len(found)
        claimant.committing_at = time.monotonic()
        return unrecorded

    return transact(db, work, batched=True, retried=False)


def claim_next_steps(
    unit: UnitOfWork, capacity: Capacity, backlog: QueueSelector, outcomes: list[Outcome]
) -> None:
    """Claim the new jobs that may skip their queues, which saves a write and a read for each.

    A function that is in memory would have to be replayed by any other process. So while
    handlers are quick, its next step takes the place of its last even if there is no room.
    """
    in_memory = {o.job.workflow_id for o in outcomes if o.request or o.job.is_function}
    for ctx in unit.contexts.values():
        for job in ctx.added:
            if type(job) is not JobRecord or not capacity.may_claim(job):
                continue
            if backlog and not _may_overtake(ctx, job, capacity, backlog):
                continue
            replaces_a_claim = job.workflow_id in in_memory and job.item is None
            if capacity.admits(job, replaces_a_claim=replaces_a_claim):
                capacity.claimant.claim_new(ctx, job)


def _may_overtake(
    ctx: WorkflowContext, job: JobRecord, capacity: Capacity, backlog: QueueSelector
) -> bool:
    """Return whether a new job may go ahead of the jobs that are ready already."""
    if not (capacity.handlers_are_quick or job.is_function):
        return False
    if job.is_item or (job.visit > 0 and job.visit % MAX_STREAK == 0):
        return False  # Such jobs could keep the others waiting for ever.
    if not backlog.max_rank_at or job.priority > backlog.min_priority:
        return True
    return urgency.rank_of(ctx, job) <= backlog.max_rank_at
