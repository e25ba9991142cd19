"""Moving on work that was waiting for a time, a limit, an event or another workflow.

`run_due` is the driver. The worker, `--once`, the deadline check and the simulator all use it.
"""

from collections.abc import Callable
from datetime import datetime
from enum import Flag, auto

from queuety import clock
from queuety.db import Database, jobs, workflows
from queuety.db.backends.base import Lock
from queuety.db.jobs import PollResult
from queuety.db.records import JobRecord, WaitRecord
from queuety.db.tables import WAITS
from queuety.engine.admission import admit
from queuety.engine.complete import why_unreadable
from queuety.engine.deadlines import expire_late
from queuety.engine.events import pass_on_events
from queuety.engine.unit_of_work import UnitOfWork, run_isolating_failures, transact
from queuety.jobs.lifecycle import enqueue
from queuety.statuses import ACTIVE, ENDED, HOOK_QUEUE, Lane, WorkflowStatus
from queuety.workflows import catching_up, compensation, transitions
from queuety.workflows.context import WorkflowContext
from queuety.workflows.wakers import add_waker

Action = Callable[[Database], bool]


class Timer(Flag):
    RETRIES = auto()
    DELAYS = auto()
    LIMITS = auto()
    WAITS = auto()
    ALL = RETRIES | DELAYS | LIMITS | WAITS


def run_due(db: Database, polled: PollResult, kinds: Timer = Timer.ALL) -> bool:
    """Deal with one batch of each kind of timer that is due. Return whether anything moved."""
    now = clock.now()
    return sum(run(db) for at, run in _timers(polled, kinds, now) if at <= now) > 0


def run_all_due(db: Database, kinds: Timer = Timer.ALL) -> None:
    """Call `run_due` until nothing more moves."""
    while run_due(db, jobs.poll(db, Lane.SHARED, [HOOK_QUEUE]), kinds):
        pass


def next_due(polled: PollResult, kinds: Timer = Timer.ALL) -> datetime | None:
    return min((at for at, _ in _timers(polled, kinds, clock.now())), default=None)


def _timers(polled: PollResult, kinds: Timer, now: datetime) -> list[tuple[datetime, Action]]:
    """Return when each of these kinds of timer is next due, and what deals with it."""
    every: list[tuple[Timer, datetime | None, Action]] = [
        (Timer.RETRIES, polled.next_retry, _enqueue_due_retries),
        (Timer.DELAYS, polled.next_timer, _end_due_delays),
        (Timer.LIMITS, polled.next_admission, lambda db: admit(db) is not None),
        (Timer.WAITS, now if polled.waits_due else None, _resolve_due_waits),
    ]
    return [(at, run) for kind, at, run in every if at and kind in kinds]


def enqueue_all(db: Database, lock: Callable[[datetime], list[JobRecord]]) -> int:
    """Queue the jobs that `lock` finds, and return how many there were."""

    def work(unit: UnitOfWork) -> int:
        for job in lock(unit.now):
            enqueue(unit.jobs.setdefault(job.id, job), unit.now)
        return len(unit.jobs)

    return transact(db, work)


def _enqueue_due_retries(db: Database) -> bool:
    return enqueue_all(db, lambda now: jobs.done_sleeping(db, now, workflows.BATCH_ROWS)) > 0


def _end_due_delays(db: Database) -> bool:
    def wake(unit: UnitOfWork, workflow_ids: list[int]) -> int:
        contexts = unit.lock(workflow_ids, Lock.SKIP).values()
        due = [c for c in contexts if c.run.wake_at and c.run.wake_at <= unit.now]
        for ctx in due:
            transitions.wake(ctx)
        expire_late(unit, due, Lock.SKIP)
        return len(due)

    def block(workflow_id: int, error: Exception) -> list[int]:
        return run_isolating_failures(
            db, [workflow_id], lambda unit, _: _block(unit, workflow_id, error)
        )

    with db.transaction():
        due = workflows.done_sleeping(db, clock.now())
    counts = [run_isolating_failures(db, batch, wake, block) for batch in workflows.batches(due)]
    return any(map(any, counts))


def _resolve_due_waits(db: Database) -> bool:
    """Deal with the waits that are due, and then with events. Return whether anything moved.

    A wait is due when it is new, and again when its target ends. If the target has ended, wake the
    waiter. If not, set the target's `awaited`, so that its end makes the wait due again.
    If the target failed and the waiter can go on waiting, keep the wait: a retry makes it due.
    """

    def block(wait_id: int, error: Exception) -> list[int]:
        return run_isolating_failures(
            db, [wait_id], lambda unit, _: _block_waiter(unit, wait_id, error)
        )

    after, resolved = 0, 0
    while waits := workflows.due_waits(db, after):
        resolved += sum(run_isolating_failures(db, [wait.id for wait in waits], _resolve, block))
        after = waits[-1].id
    return pass_on_events(db) or bool(resolved)


def _block(unit: UnitOfWork, workflow_id: int, error: Exception) -> int:
    """Replace a timer or a wait that raised an error with a blocked job. Return 0 if locked."""
    if not (ctx := unit.lock([workflow_id], Lock.SKIP).get(workflow_id)):
        return 0
    ctx.run.wake_at = None
    add_waker(ctx, why_unreadable(error), error)
    return 1


def _block_waiter(unit: UnitOfWork, wait_id: int, error: Exception) -> int:
    for wait in unit.db.get(WAITS, [wait_id]):
        if _block(unit, wait.workflow_id, error):
            unit.db.delete(WAITS, [wait])  # The step asks for it again when it is woken.
            return 1
    return 0


def _resolve(unit: UnitOfWork, wait_ids: list[int]) -> int:
    db = unit.db
    ids = {i for wait in db.get(WAITS, wait_ids) for i in (wait.workflow_id, wait.target_id)}
    contexts = unit.lock(ids, Lock.SKIP)
    busy = workflows.sizes_of(db, ids - contexts.keys())
    marked: list[WaitRecord] = []
    over: list[WaitRecord] = []
    kept: list[WaitRecord] = []
    abandoned: set[int] = set()
    for wait in db.get(WAITS, wait_ids, Lock.SKIP):
        waiter, target = contexts.get(wait.workflow_id), contexts.get(wait.target_id)
        if wait.target_id in busy or (wait.owns and wait.workflow_id in busy):
            continue
        parent = waiter if wait.owns and waiter and waiter.run.visit == wait.visit else None
        has_failed = target and target.run.status is WorkflowStatus.FAILED
        if parent and parent.run.status in ENDED and wait.workflow_id not in abandoned:
            abandoned.add(wait.workflow_id)  # One look covers all the children of a gather.
            transitions.finish_abandoned_child(parent)
        awaits_stop = parent and parent.memo.child_is_unsettled
        if parent and parent.run.status in ACTIVE and parent.memo.child_is_behind:
            children = parent.step.own_children(parent)
            if not catching_up.children_are_behind(parent, children, unit.now, []):
                over.append(wait)
        elif target and (
            target.run.status not in ENDED
            or (awaits_stop and not compensation.has_stopped_working(target))
        ):
            target.run.awaited, wait.due = True, None
            marked.append(wait)
        elif has_failed and waiter and _still_waits(waiter, wait) and waiter.step.outlasts_failures:
            wait.due = None
            kept.append(wait)
        elif wait.workflow_id not in busy:
            over.append(wait)
    db.save(WAITS, marked + kept)
    db.delete(WAITS, over)
    woken = {}
    for wait in over + kept:
        waiter, target = contexts.get(wait.workflow_id), contexts.get(wait.target_id)
        ending = target.run.status if target else None
        if waiter and _still_waits(waiter, wait) and waiter.step.on_awaited_ended(waiter, ending):
            woken[wait.workflow_id] = waiter
    for waiter in woken.values():
        transitions.wake(waiter)
    return len(marked) + len(over) + len(kept)


def _still_waits(waiter: WorkflowContext, wait: WaitRecord) -> bool:
    return waiter.run.status in ACTIVE and waiter.run.visit == wait.visit
