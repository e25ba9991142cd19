"""Claiming a workflow's next job before it is inserted, which saves a write and a work cycle."""

import itertools
import time
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

from queuety.db.queues import is_served
from queuety.db.records import JobRecord
from queuety.engine.claim import Capacity, Claimant
from queuety.engine.queues import QueueSelector
from queuety.engine.turns import TURNS
from queuety.engine.unit_of_work import UnitOfWork
from queuety.jobs.context import Claim
from queuety.workflows import urgency
from queuety.workflows.context import WorkflowContext

#: After this many steps in a row, a workflow's next job goes to the back of its queue.
MAX_STREAK = 32


@dataclass(frozen=True, slots=True)
class Backlog:
    """What a poll has found of the ready jobs that a next step would go ahead of."""

    exists: bool
    min_priority: int
    max_rank_at: datetime | None
    has_tenants: bool

    @classmethod
    def of(cls, selector: QueueSelector) -> Self:
        return cls(
            bool(selector), selector.min_priority, selector.max_rank_at, selector.has_tenants
        )

    def may_have_another_tenant(self, finished: Iterable[JobRecord]) -> bool:
        """Return whether the jobs that are ready may be another tenant's than those finished."""
        return self.has_tenants or (self.exists and any(job.tenant for job in finished))

    def is_more_urgent(self, ctx: WorkflowContext, job: JobRecord) -> bool:
        if not self.max_rank_at or job.priority > self.min_priority:
            return False
        return urgency.rank_of(ctx, job) > self.max_rank_at


def claim_next_steps(
    unit: UnitOfWork,
    claimant: Claimant,
    capacity: Capacity,
    backlog: Backlog,
    in_memory: Container[int | None] = (),
) -> list[Claim]:
    """Claim a unit's new jobs that may go ahead of the backlog, as far as there is room.

    A function that is `in_memory` would have to be replayed by any other process. So while
    handlers are quick, its next step takes the place of its last even if there is no room.
    """
    takes_any = capacity.handlers_are_quick or not backlog.exists
    return [
        claimant.claim_new(ctx, job)
        for ctx in unit.contexts.values()
        for job in ctx.added
        if type(job) is JobRecord
        and job.ready
        and (takes_any or job.is_function)
        and job.lane is capacity.lane
        and job.priority >= backlog.min_priority
        and is_served(job.queue, capacity.queues, capacity.paused)
        and not (backlog.exists and _must_queue(job))
        and not (backlog.max_rank_at and backlog.is_more_urgent(ctx, job))
        and capacity.admits(job, replaces_a_claim=job.workflow_id in in_memory and job.item is None)
    ]


def _must_queue(job: JobRecord) -> bool:
    """Return whether claiming this new job at once could keep older jobs waiting for ever."""
    return (job.visit > 0 and job.visit % MAX_STREAK == 0) or job.is_item


class Successors:
    """Lets atomic steps claim their next jobs on handler threads, by what the poller last saw."""

    def __init__(self) -> None:
        self._offer: tuple[Capacity, Backlog, float, float] | None = None
        self._numbers = itertools.count(1)

    def allow(self, capacity: Capacity, backlog: Backlog, until: float, start_by: float) -> None:
        """Allow claims until a monotonic time. Each must start by `start_by`, or be given back."""
        self._offer = capacity, backlog, until, start_by

    def forbid(self) -> None:
        self._offer = None

    def claim(self, unit: UnitOfWork, finished: JobRecord) -> Claim | None:
        """Claim at most one new job, which takes the finished job's place in the pool."""
        if not (offer := self._offer):
            return None
        capacity, backlog, until, start_by = offer
        if time.monotonic() > until:
            return None
        # As in a work cycle, one place in `TURNS` is left to the queue while tenants take turns.
        if backlog.may_have_another_tenant([finished]) and next(self._numbers) % TURNS == 0:
            return None
        claimant = Claimant(capacity.worker_id, unit.now)
        one_place = replace(capacity, room=1, free_threads=0)
        for claim in claim_next_steps(unit, claimant, one_place, backlog):
            claim.start_by = start_by
            return claim
        return None
