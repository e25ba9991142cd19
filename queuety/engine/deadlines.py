"""Expiring workflows: in the periodic check, and wherever a worker would move a late run."""

import math
import time
from collections.abc import Callable, Collection

from django.db import Error

from queuety import clock
from queuety.db import Database, metrics, workflows
from queuety.db.backends.base import Lock
from queuety.engine.unit_of_work import UnitOfWork, log_and_skip, run_isolating_failures
from queuety.statuses import ACTIVE, ENDED
from queuety.workflows import catching_up, deadlines, transitions, urgency
from queuety.workflows.context import WorkflowContext

#: Most locks are held for milliseconds, so this many retries of locked workflows are not delayed.
PROMPT_RETURNS = 6
#: Each later retry waits this many seconds, times the number of batches in the previous retry.
REST_PER_BATCH = 0.05
#: A work cycle locks a workflow for milliseconds. `finish` leaves a longer lock to the next check.
LOCK_RETRY_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2)


def expire_late(unit: UnitOfWork, contexts: Collection[WorkflowContext], lock: Lock) -> set[int]:
    """Expire those of these locked runs that are late, and the late runs that they are steps of.

    Return the ids of the runs that must be left as they are for now, because another transaction
    has locked a run that they are a step of.
    """
    if unit.ignores_deadlines:
        return set()
    now = unit.now
    late = [
        ctx
        for ctx in contexts
        if (at := ctx.run.nearest_deadline_at) and at <= now and ctx.run.status not in ENDED
    ]
    if not late:
        return set()
    children = [c for c in late if c.run.parents_deadline_at and c.run.parents_deadline_at <= now]
    owners = _owners_of(unit.db, [child.run.id for child in children])
    every_owner = {i for ids in owners.values() for i in ids}
    unit.lock(every_owner - unit.contexts.keys(), lock)
    busy = workflows.sizes_of(unit.db, every_owner - unit.contexts.keys())
    held_up = {child_id for child_id, ids in owners.items() if not busy.keys().isdisjoint(ids)}
    # A parent has the lower id, so it expires first and cancels its children, as in a check.
    ids = sorted(({ctx.run.id for ctx in late} | (every_owner & unit.contexts.keys())) - held_up)
    due = [ctx for i in ids if deadlines.is_expired((ctx := unit.contexts[i]).run, now)]
    unit.lock_unfinished_jobs([ctx.run for ctx in due], Lock.WAIT)
    unit.expired += sum(map(deadlines.check, due))
    for child in children:
        if child.run.status not in ENDED and child.run.id not in held_up:
            # Its parent had failed earlier or is paused, so that deadline no longer stops it.
            runs = [unit.contexts[i].run for i in owners[child.run.id] if i in unit.contexts]
            left = [run.deadline_at for run in runs if urgency.could_expire(run)]
            child.run.parents_deadline_at = min(filter(None, left), default=None)
    return held_up


def _owners_of(db: Database, child_ids: list[int]) -> dict[int, list[int]]:
    """Return, for each child, the run that it is a step of, that run's owner, and so on."""
    chains: dict[int, list[int]] = {child_id: [] for child_id in child_ids}
    tops = {child_id: child_id for child_id in child_ids}
    while tops:
        found = workflows.owners_of(db, set(tops.values()))
        tops = {child_id: found[top] for child_id, top in tops.items() if top in found}
        for child_id, owner_id in tops.items():
            chains[child_id].append(owner_id)
    return chains


class DeadlineCheck:
    """One check, made a batch at a time. A workflow that is locked is kept for a later batch.

    `before_writing` may claim the hooks that a batch has queued.
    """

    def __init__(
        self, db: Database, before_writing: Callable[[UnitOfWork], None] = lambda unit: None
    ) -> None:
        self.expired = 0
        self.skipped: dict[int, int] = {}
        self._db = db
        self._before_writing = before_writing
        self._began = clock.now()
        self._seen: set[int] = set()
        self._left_over = 0
        self._returns = self._recorded = 0
        self._rest_until = -math.inf
        #: Whether a `RiskCheck` could find anything to do.
        self.has_risks = False
        self.hooks_owed = self._look()

    @property
    def has_batches(self) -> bool:
        return bool(self._batches) or self._more

    def _look(self) -> bool:
        """Batch newly found workflows. Return whether any hook is ready, claimed or due.

        Locked and damaged workflows stay at the front of the index, so the query reads past them.
        Allowing for twice their number keeps the total of rows read proportional to that number.
        """
        most = workflows.MAX_DUE + 2 * max(self._left_over, len(self.skipped))
        found = workflows.past_a_deadline(self._db, self._began, most)
        fresh = {i: size for i, size in found.workflows.items() if i not in self._seen}
        self._batches = list(workflows.batches(fresh))[::-1]
        self._more = len(found.workflows) >= most
        self._left_over = len(found.workflows) - len(fresh)
        self._seen = set(found.workflows)
        self.has_risks = found.has_risks
        return found.hooks_owed

    def advance(self) -> bool:
        """Check the next batch, or else try the locked workflows again. Return whether it did."""
        if not self.has_batches:
            self._return_to_skipped()
        return self._next_batch()

    def finish(self) -> None:
        """Check every batch, waiting briefly for locked workflows, and record the check."""
        for pause in (*LOCK_RETRY_SECONDS, None):
            while self._next_batch():
                pass
            if not self.skipped or pause is None:
                break
            time.sleep(pause)
            self._return_to_skipped()
        self.record()

    def record(self) -> None:
        """Store when the check was made, and add its new expiries to the metrics."""
        metrics.count_expiries(self._db, self.expired - self._recorded, clock.now(), is_check=True)
        self._recorded = self.expired

    def _next_batch(self) -> bool:
        """Check one batch. Return False, having done nothing, if only locked workflows are left."""
        while not self._batches and self._more:
            self._look()
        if not self._batches:
            return False
        batch = self._batches[-1]
        for expired, skipped in run_isolating_failures(self._db, batch, self._apply, _come_back):
            self.expired += expired
            self.skipped.update(skipped)
        self._batches.pop()
        return True

    def _return_to_skipped(self) -> None:
        """Plan batches of the locked workflows, unless they were tried too recently.

        The pause grows with their number, so a caller may poll this however many are locked.
        """
        if (now := time.monotonic()) < self._rest_until:
            return
        self._batches = list(workflows.batches(self.skipped))[::-1]
        self.skipped = {}
        self._returns += 1
        if self._returns >= PROMPT_RETURNS:
            self._rest_until = now + REST_PER_BATCH * len(self._batches)

    def _apply(self, unit: UnitOfWork, ids: list[int]) -> tuple[int, workflows.Sizes]:
        contexts = unit.lock(ids, Lock.SKIP)
        half_locked = unit.lock_unfinished_jobs([c.run for c in contexts.values()], Lock.SKIP)
        expired = sum(deadlines.check(c) for i, c in contexts.items() if i not in half_locked)
        for ctx in contexts.values():
            if _has_sla_due(ctx) and ctx.run.id not in half_locked:
                _end_wait_that_is_over(ctx)
        self._before_writing(unit)
        unit.write()  # This tells of the SLAs that are due, except in runs that must catch up.
        done = {i for i, ctx in contexts.items() if not _has_sla_due(ctx)} - half_locked
        return expired, workflows.sizes_of(unit.db, set(ids) - done)


def _end_wait_that_is_over(ctx: WorkflowContext) -> None:
    """End a run's wait, and its children's. That may stop a clock, and there may be no worker."""
    if ctx.run.status in ACTIVE and not ctx.definition.problem:
        for child in ctx.own_children():
            _end_wait_that_is_over(child)
        if (ends_at := catching_up.ends_by_itself_at(ctx)) and ends_at <= ctx.now:
            transitions.wake(ctx)


def _has_sla_due(ctx: WorkflowContext) -> bool:
    return ctx.run.sla_check_at is not None and ctx.run.sla_check_at <= ctx.now


def _come_back(workflow_id: int, error: Exception) -> list[tuple[int, workflows.Sizes]]:
    """Treat an expiry that the database has refused like a locked workflow, to try it again."""
    log_and_skip(workflow_id, error)
    return [(0, {workflow_id: 0})] if isinstance(error, Error) else []
