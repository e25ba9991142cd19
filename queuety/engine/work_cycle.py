"""The work cycle: one transaction that records finished jobs and claims more."""

import math
import time
from collections.abc import Container
from itertools import takewhile

from queuety.db import Database
from queuety.db.backends.base import Lock
from queuety.db.lines import Lines
from queuety.db.queues import is_served
from queuety.db.records import JobRecord
from queuety.engine.claim import Capacity, Claimant, claim_jobs
from queuety.engine.complete import complete_jobs
from queuety.engine.queues import QueueSelector
from queuety.engine.turns import TURNS
from queuety.engine.unit_of_work import UnitOfWork, transact
from queuety.jobs.context import Claim
from queuety.jobs.lifecycle import Outcome
from queuety.workflows import urgency
from queuety.workflows.context import WorkflowContext

#: After this many steps in a row, a workflow's next job goes to the back of its queue.
MAX_STREAK = 32


class WorkCycle:
    def __init__(self, db: Database, capacity: Capacity, selector: QueueSelector) -> None:
        self._db = db
        self._capacity = capacity
        self._selector = selector
        #: Set just before the commit, so that they are known even if the commit raises.
        self.claims: list[Claim] = []
        self.committing_at = math.inf
        #: Whether the cycle has claimed every job that was ready.
        self.took_all = False
        #: Whether the cycle has made work or set a timer, which only a new poll would show.
        self.left_work = False

    def run(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Return the outcomes whose rows were locked, which the next cycle must record."""
        capacity, selector = self._capacity, self._selector

        def work(unit: UnitOfWork) -> list[Outcome]:
            claimant = Claimant(capacity.worker_id, unit.now)
            unrecorded = complete_jobs(unit, outcomes, Lock.SKIP) if outcomes else []
            in_memory = {each.job.workflow_id for each in outcomes if _is_of_function(each)}
            # Next steps leave some room to the queue, or one tenant's workflows could take it all.
            kept = math.ceil(capacity.room / TURNS) if self._tenants_wait(outcomes) else 0
            capacity.room -= kept
            next_steps = self._claim_next_steps(unit, claimant, in_memory)
            capacity.room += kept
            unit.write(job_ids=bool(next_steps))
            if unit.has_made_work:
                selector.expect_new_jobs()
            lines, room = Lines.of_lane(capacity.lane), capacity.room
            found = selector.lock(self._db, lines, room) if room > 0 else []
            ready = list(takewhile(capacity.admits, found))
            taken = claim_jobs(self._db, claimant, ready)
            self.claims, self.left_work = next_steps + taken, unit.has_made_work
            self.took_all = not selector and len(taken) == len(found) and capacity.is_unmet
            self.committing_at = time.monotonic()
            return unrecorded

        return transact(self._db, work, batched=True, retried=False)

    def _tenants_wait(self, outcomes: list[Outcome]) -> bool:
        """Return whether the jobs that are ready may be another tenant's than those finished."""
        selector = self._selector
        return selector.has_tenants or (bool(selector) and any(o.job.tenant for o in outcomes))

    def _claim_next_steps(
        self, unit: UnitOfWork, claimant: Claimant, in_memory: Container[int | None]
    ) -> list[Claim]:
        """Claim new jobs before they are inserted, which saves a write and a cycle for each.

        A function that is `in_memory` would have to be replayed by any other process. So while
        handlers are quick, its next step takes the place of its last even if there is no room.
        """
        capacity, min_priority = self._capacity, self._selector.min_priority
        others_wait = bool(self._selector)
        takes_any = capacity.handlers_are_quick or not others_wait
        return [
            claimant.claim_new(ctx, job)
            for ctx in unit.contexts.values()
            for job in ctx.added
            if type(job) is JobRecord
            and job.ready
            and (takes_any or job.is_function)
            and job.lane is capacity.lane
            and job.priority >= min_priority
            and is_served(job.queue, capacity.queues, capacity.paused)
            and not (others_wait and _must_queue(job))
            and not (self._selector.max_rank_at and self._is_less_urgent(ctx, job))
            and capacity.admits(
                job, replaces_a_claim=job.workflow_id in in_memory and job.item is None
            )
        ]

    def _is_less_urgent(self, ctx: WorkflowContext, job: JobRecord) -> bool:
        selector = self._selector
        if not selector.max_rank_at or job.priority > selector.min_priority:
            return False
        return urgency.rank_of(ctx, job) > selector.max_rank_at


def _is_of_function(outcome: Outcome) -> bool:
    return outcome.request is not None or outcome.job.is_function


def _must_queue(job: JobRecord) -> bool:
    """Return whether claiming this new job at once could keep older jobs waiting for ever."""
    return (job.visit > 0 and job.visit % MAX_STREAK == 0) or job.is_item
