"""One batch of jobs, and one deadline check, each in the calling thread."""

from queuety.db import Database, jobs
from queuety.db.queues import Queues, is_served, paused
from queuety.db.records import JobRecord
from queuety.db.tables import JOBS
from queuety.engine import retention, timers
from queuety.engine.admission import admit
from queuety.engine.claim import Claimant, ready_jobs
from queuety.engine.deadlines import DeadlineCheck
from queuety.engine.risks import RiskCheck
from queuety.engine.timers import Timer
from queuety.engine.unit_of_work import UnitOfWork
from queuety.jobs.context import Claim
from queuety.jobs.lifecycle import ignoring_deadlines
from queuety.jobs.options import read_options
from queuety.make_async import make_async
from queuety.schedules import ticker
from queuety.statuses import HOOK_QUEUE, Lane
from queuety.worker.config import queues_of
from queuety.worker.inline import InlineWorker, database_outside_transactions, recover_dead_workers

BATCH_SIZE = 100


def work_once(queues: Queues = None, batch_size: int = BATCH_SIZE) -> int:
    """Run the jobs that are due now, and not their successors. Return how many ran."""
    db = database_outside_transactions("queuety_work --once")
    before = ignoring_deadlines.set(True)
    try:
        return _run_batch(db, queues, batch_size)
    finally:
        ignoring_deadlines.reset(before)


def _run_batch(db: Database, queues: Queues, batch_size: int) -> int:
    recover_dead_workers(db)
    ticker.Ticker(db).tick_all()
    if jobs.blocked_gates(db):
        with (worker := InlineWorker(db, queues)).alive():
            worker.unblock()
    timers.run_all_due(db)
    lanes = {lane: queues_of(lane, queues) for lane in Lane}
    newest, count = db.newest_id(JOBS), 0
    if batch := ready_jobs(db, lanes, batch_size):
        worker, tried = InlineWorker(db, queues), set()
        with worker.alive():
            while batch and not worker.stop_signal:
                count += worker.claim_and_run(batch)
                tried |= {job.id for job in batch if job.limits}
                # Jobs that were due from the start, and that a limit held back until now.
                admitted = [job for job in _admit(db) if job.id <= newest and job.id not in tried]
                batch = _served(db, admitted, queues)[: batch_size - count]
            # Let durable functions choose their next steps now, so that the next batch runs those.
            worker.claim_and_run(_served(db, jobs.ready_functions(db, newest), queues))
        timers.run_all_due(db, Timer.WAITS)
    retention.prune_for_a_moment(db)
    return count


def _served(db: Database, found: list[JobRecord], queues: Queues) -> list[JobRecord]:
    on_hold = paused(db) if found else frozenset()
    return [job for job in found if is_served(job.queue, queues, on_hold)]


def _admit(db: Database) -> list[JobRecord]:
    ready = []
    while (admitted := admit(db)) is not None:
        ready += [job for job in admitted if job.ready]
    return ready


def check_deadlines() -> int:
    """Expire the workflows that are past their deadline, and return how many there were.

    Their handlers run in this thread. A worker does the same by itself, so call this only where no
    worker stays running. Outside tests, it refuses to run in a transaction, because the expiry must
    commit before the handler runs. A handler that is waiting for its backoff runs in a later check.
    """
    db = database_outside_transactions("check_deadlines()")
    worker = InlineWorker(db)

    def claim_hooks(unit: UnitOfWork) -> None:
        claimant = Claimant(worker.id)
        for ctx in unit.contexts.values():
            for record in ctx.added:
                if isinstance(record, JobRecord) and record.lane is Lane.HOOKS:
                    claimant.mark(record)

    check = DeadlineCheck(db, before_writing=claim_hooks)
    if not (check.has_batches or check.hooks_owed or check.has_risks):
        check.record()
        return 0
    with worker.alive():
        check.finish()  # This comes first, so that a slow handler delays no expiry.
        _run_claimed_hooks(db, worker)
        if check.hooks_owed:
            recover_dead_workers(db)
        timers.run_all_due(db, Timer.RETRIES)
        # Run the hooks of dead processes, and the hooks that follow those that have just run.
        _run_ready_hooks(db, worker)
        RiskCheck(db).finish()  # This comes last, so that a fault in it cannot stop a hook.
        _run_ready_hooks(db, worker)
    timers.run_all_due(db, Timer.WAITS)
    worker.pass_on_stop_signal()
    return check.expired


def _run_ready_hooks(db: Database, worker: InlineWorker) -> None:
    lanes = dict.fromkeys((Lane.HOOKS, Lane.ALONE), (HOOK_QUEUE,))
    while worker.claim_and_run(ready_jobs(db, lanes, BATCH_SIZE)):
        pass


def _run_claimed_hooks(db: Database, worker: InlineWorker) -> None:
    for hooks in jobs.held_by(db, worker.id):
        while hooks and not worker.stop_signal:
            hook = hooks.pop(0)  # So that only one large state is in memory at a time.
            if status := jobs.claim_statuses(db, [hook.id]).get(hook.id):
                jobs.read_the_rest(db, hook)
                options = read_options(hook.options)
                worker.run(Claim(hook, options, hook.payload or "", status.deadline_at))


acheck_deadlines = make_async(check_deadlines)
