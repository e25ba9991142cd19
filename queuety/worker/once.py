"""One batch of jobs, and one deadline check, each in the calling thread."""

import time

from queuety.db import Database, jobs
from queuety.db.records import JobRecord
from queuety.jobs.context import Claim
from queuety.jobs.options import read_options
from queuety.statuses import Lane
from queuety.twins import async_twin
from queuety.worker.claiming import Claimant
from queuety.worker.inline import (
    InlineWorker,
    database_outside_transactions,
    ready_jobs,
    recover_dead_workers,
)
from queuety.worker.plan import queues_of
from queuety.workflows import waking
from queuety.workflows.check import DeadlineCheck
from queuety.workflows.store import Store

BATCH_SIZE = 100
#: A worker's turn holds a workflow for milliseconds. One held longer is for the next check.
LOCK_RETRY_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2)


def work_once(queues: jobs.Queues = None, batch_size: int = BATCH_SIZE) -> int:
    """Run the jobs that are due now, and not their successors. Returns how many ran."""
    db = database_outside_transactions("queuety_work --once")
    recover_dead_workers(db)
    _wake(db)
    batch = ready_jobs(db, {lane: queues_of(lane, queues) for lane in Lane}, batch_size)
    if not batch:
        return 0
    worker = InlineWorker(db)
    with worker.alive():
        count = worker.claim_and_run(batch)
    _resolve_waits(db)
    return count


def _wake(db: Database) -> None:
    while waking.offer_due_retries(db) | waking.end_due_delays(db):
        pass
    _resolve_waits(db)


def _resolve_waits(db: Database) -> None:
    while waking.resolve_due_waits(db):
        pass


def check_deadlines() -> int:
    """Expire the workflows that are past their deadline, run their handlers, and count them."""
    db = database_outside_transactions("check_deadlines()")
    worker = InlineWorker(db)

    def claim_hooks(store: Store) -> None:
        claimant = Claimant(worker.id, store.now)
        for change in store.changes.values():
            for record in change.added:
                if isinstance(record, JobRecord) and record.lane is Lane.HOOKS:
                    claimant.mark(record)

    check = DeadlineCheck(db, before_writing=claim_hooks)
    if not check.has_batches and not check.hooks_owed:
        return 0
    with worker.alive():
        _expire_all(check)  # First, so that a slow handler delays no expiry.
        _run_claimed_hooks(db, worker)
        if check.hooks_owed:
            recover_dead_workers(db)
        # Those of a dead process, and those that were to follow the ones that have just run.
        lanes = dict.fromkeys((Lane.HOOKS, Lane.ALONE), (jobs.HOOK_QUEUE,))
        while worker.claim_and_run(ready_jobs(db, lanes, BATCH_SIZE)):
            pass
    _resolve_waits(db)
    worker.pass_on_stop_signal()
    return check.expired


def _expire_all(check: DeadlineCheck) -> None:
    for pause in (*LOCK_RETRY_SECONDS, None):
        while check.next_batch():
            pass
        if not check.skipped or pause is None:
            return
        time.sleep(pause)
        check.return_to_skipped()


def _run_claimed_hooks(db: Database, worker: InlineWorker) -> None:
    for hooks in jobs.held_by(db, worker.id):
        standings = jobs.standings(db, [hook.id for hook in hooks]) if hooks else {}
        for hook in hooks:
            if worker.stop_signal:
                return
            deadline_at = standings[hook.id].deadline_at if hook.id in standings else None
            worker.run(Claim(hook, read_options(hook.options), hook.payload or "", deadline_at))


acheck_deadlines = async_twin(check_deadlines)
