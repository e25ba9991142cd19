"""Publishing events, and passing them on to the runs that wait for them.

A publisher and a waiter share no lock, so neither waits for the other, and either may commit first
without having seen the other. Each therefore inserts an `EventWait` that is due, and a worker looks
for the other side once that row has committed. Whichever commits last is sure to be matched.
"""

from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import partial

from django.db import Error, IntegrityError

from queuety import clock
from queuety.db import Database, events, workflows
from queuety.db.backends.base import Lock
from queuety.db.tables import EVENT_WAITS
from queuety.engine.complete import why_unreadable
from queuety.engine.erasure import unless_erased
from queuety.engine.unit_of_work import UnitOfWork, run_isolating_failures
from queuety.jobs.tenants import Labels
from queuety.workflows import transitions
from queuety.workflows.steps.waits import event_digest
from queuety.workflows.wakers import add_waker

#: An event whose transaction commits later than this is given the time of the commit.
PROMPT_COMMIT = timedelta(milliseconds=100)


def publish(db: Database, labels: Labels, key: str, data: str) -> bool:
    """Store an event, and return False if its key has one already."""
    digest, now, is_callers = event_digest(labels.tenant, key), clock.now(), db.in_transaction
    # A plain insert finds a repeat at every isolation level, even one that the snapshot hides.
    insert = partial(events.insert, db, digest, key, labels, now, data)

    def write() -> None:
        with db.inserting_key(digest) if is_callers else nullcontext():
            db.transact(insert, batched=True)

    try:
        unless_erased(labels, write)
    except IntegrityError:
        return False

    def note_slow_commit() -> None:
        """Keep an event from ending, after an outage, a wait that timed out before the commit."""
        if (committed_at := clock.now()) - now > PROMPT_COMMIT:
            with suppress(Error):  # The event has committed, so its caller must not fail.
                db.transact(partial(events.set_time, db, digest, committed_at))

    if not db.commits_by_hand:
        db.after_commit(note_slow_commit)
    db.notify()
    return True


def pass_on_events(db: Database) -> bool:
    """Deal with one batch of new events and new waits. Return whether anything moved."""

    def block(workflow_id: int, error: Exception) -> list[int]:
        return run_isolating_failures(db, [workflow_id], partial(_tell, error=error))

    after, moved = 0, 0
    while not moved and (due := events.due_waits(db, after)):
        announced = {each.digest for each in due if not each.workflow_id}
        untold = events.untold_waits(db, events.find(db, announced, with_data=False))
        if ids := sorted({each.workflow_id for each in due + untold if each.workflow_id}):
            moved += sum(run_isolating_failures(db, ids, _tell, block))
        finished = announced - {each.digest for each in untold}
        if done := [each.id for each in due if not each.workflow_id and each.digest in finished]:
            moved += sum(run_isolating_failures(db, done, _delete_announcements))
        after = due[-1].id
    return bool(moved)


def _delete_announcements(unit: UnitOfWork, ids: list[int]) -> int:
    unit.db.delete(EVENT_WAITS, locked := unit.db.get(EVENT_WAITS, ids, Lock.SKIP))
    return len(locked)


def _tell(unit: UnitOfWork, workflow_ids: list[int], error: Exception | None = None) -> int:
    """Wake those of these runs whose events have come, or block one that has raised `error`."""
    db, contexts = unit.db, unit.lock(workflow_ids, Lock.SKIP)
    busy = workflows.sizes_of(db, set(workflow_ids) - contexts.keys())
    waits = unit.read_event_waits([i for i in workflow_ids if i not in busy])
    unit.read_events({wait.digest for wait in waits})
    for wait in waits:
        wait.due, wait.is_told = None, bool(unit.event(wait.digest))
    for i in contexts.keys() & {wait.workflow_id for wait in waits if wait.is_told}:
        if error:
            add_waker(contexts[i], why_unreadable(error), error)
        else:
            transitions.wake(contexts[i])
    # A paused run keeps its waits, which keeps retention from deleting their events.
    db.save(EVENT_WAITS, [wait for each in unit.event_waits.values() for wait in each])
    db.delete(EVENT_WAITS, [wait for wait in waits if wait.workflow_id not in contexts])
    return len(waits)
