"""Moving on what was waiting for a time or for another workflow."""

from queuety import clock
from queuety.db import Database, jobs, runs
from queuety.db.base import Lock
from queuety.db.records import WaitRecord
from queuety.db.tables import JOBS, WAITS
from queuety.jobs.outcomes import enqueue
from queuety.statuses import ENDED, WorkflowStatus
from queuety.workflows import transitions
from queuety.workflows.batch import apply_to_each
from queuety.workflows.store import Store


def offer_due_retries(db: Database) -> bool:
    """Returns whether there were any."""
    with db.transaction():
        now = clock.now()
        due = jobs.done_sleeping(db, now, runs.BATCH_ROWS)
        for job in due:
            enqueue(job, now)
        db.save(JOBS, due)
        if due:
            db.notify()
    return bool(due)


def end_due_delays(db: Database) -> bool:
    """Returns whether there were any."""

    def wake(store: Store, workflow_ids: list[int]) -> int:
        changes = store.lock(workflow_ids, Lock.SKIP).values()
        due = [c for c in changes if c.run.wake_at and c.run.wake_at <= store.now]
        for change in due:
            transitions.wake(change)
        return len(due)

    with db.transaction():
        due = runs.done_sleeping(db, clock.now())
    return sum(sum(apply_to_each(db, batch, wake)) for batch in runs.batches(due)) > 0


def resolve_due_waits(db: Database) -> bool:
    """Returns whether any was resolved.

    A wait is due when it is new and when its target has ended. With the target locked, it has
    either ended, and the waiter is woken, or it is marked so that its end makes the wait due again.
    """
    after, resolved = 0, 0
    while waits := runs.due_waits(db, after):
        sizes = runs.sizes_of(db, {i for wait in waits for i in (wait.workflow_id, wait.target_id)})
        weights = {w.id: sizes.get(w.workflow_id, 0) + sizes.get(w.target_id, 0) for w in waits}
        for batch in runs.batches(weights):
            resolved += sum(apply_to_each(db, batch, _resolve))
        after = waits[-1].id
    return bool(resolved)


def _resolve(store: Store, wait_ids: list[int]) -> int:
    db = store.db
    ids = {i for wait in db.get(WAITS, wait_ids) for i in (wait.workflow_id, wait.target_id)}
    changes = store.lock(ids, Lock.SKIP)
    busy = runs.sizes_of(db, ids - changes.keys())
    marked: list[WaitRecord] = []
    over: list[WaitRecord] = []
    for wait in db.get(WAITS, wait_ids, Lock.SKIP):
        waiter, target = changes.get(wait.workflow_id), changes.get(wait.target_id)
        if wait.target_id in busy:
            continue
        if target and target.run.status not in ENDED:
            target.run.awaited, wait.due = True, None
            marked.append(wait)
        elif wait.workflow_id not in busy:
            if waiter and waiter.run.status is WorkflowStatus.WAITING_FOR_WORKFLOWS:
                transitions.wake(waiter)
            over.append(wait)
    db.save(WAITS, marked)
    db.delete(WAITS, over)
    return len(marked) + len(over)
