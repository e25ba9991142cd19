"""Claiming jobs. `claim_jobs` claims stored jobs, and `Claimant.claim_new` claims new ones.

A worker chooses the jobs by queue. `--once` and the simulator choose them by id, because they run
only what was due when they started. A probe takes the first of some blocked jobs.
"""

import math
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from operator import attrgetter

from queuety import clock, codec
from queuety.db import Database, jobs, slots, workflows
from queuety.db.backends.base import Lock
from queuety.db.queues import Queues, is_served, paused
from queuety.db.records import JobRecord
from queuety.db.tables import JOBS
from queuety.engine import debounce, limits
from queuety.jobs import lifecycle
from queuety.jobs.context import Claim
from queuety.jobs.options import Options, read_options
from queuety.statuses import Lane
from queuety.workflows.context import WorkflowContext

#: A queue that has been passed over for this many seconds goes first, whatever its priority.
MAX_QUEUE_WAIT = 1.0

_NO_WORKFLOW = workflows.StepInput(codec.EMPTY, None)
_WITHOUT_JOIN = Options(problem="The row that joins the items of its step has been deleted.")


class Claimant:
    """Claims jobs for one worker in one transaction, under a token that is never used again."""

    def __init__(self, worker_id: int, now: datetime) -> None:
        self._worker_id = worker_id
        self._token = secrets.randbits(63)
        self.now = now

    def mark(self, job: JobRecord) -> None:
        lifecycle.claim(job, self._worker_id, self._token, self.now)

    def claim_new(self, ctx: WorkflowContext, job: JobRecord) -> Claim:
        """Claim a job that this transaction has created and has not inserted yet."""
        self.mark(job)
        return Claim(job, read_options(job.options), ctx.input_of(job), ctx.run.nearest_deadline_at)


def claim_jobs(db: Database, claimant: Claimant, ready: list[JobRecord]) -> list[Claim]:
    """Claim jobs that the caller has locked, and read their inputs.

    Jobs whose states or arguments do not fit in one batch are left for a later claim.
    """
    ready = debounce.without_superseded(db, ready)
    found, room = _inputs(db, ready), workflows.BATCH_BYTES
    claims, without_input = [], []
    for job in ready:
        given = found[job.is_item].get(job.workflow_id) if job.workflow_id else _NO_WORKFLOW
        if not given:
            without_input.append(job)
        elif given.state is not None or job.payload is not None:
            if not job.is_whole:
                if room <= 0:
                    continue
                room -= jobs.read_the_rest(db, job)
            claimant.mark(job)
            state = job.payload or given.state or ""
            claims.append(Claim(job, read_options(job.options), state, given.deadline_at))
    orphans, without_join = _look_again(db, without_input)
    for job in without_join:
        claimant.mark(job)
        claims.append(Claim(job, _WITHOUT_JOIN, codec.EMPTY, None))
    db.delete(JOBS, orphans)
    limits.free_slots_of_deleted(db, orphans, claimant.now)
    db.save(JOBS, claimed := [claim.job for claim in claims])
    limits.update_slots(db, claimed, claimant.now)
    return sorted(claims, key=attrgetter("job.priority"), reverse=True)


def _look_again(db: Database, missed: list[JobRecord]) -> tuple[list[JobRecord], list[JobRecord]]:
    """Query again. Return the jobs whose workflow is deleted, and the items whose join is.

    On PostgreSQL, a query that has waited for a table to be rewritten finds that table empty.
    """
    if not missed:
        return [], []
    existing = workflows.sizes_of(db, {job.workflow_id or 0 for job in missed})
    items = [job for job in missed if job.is_item and job.workflow_id in existing]
    joined = _inputs(db, items)[True]
    orphans = [job for job in missed if job.workflow_id not in existing]
    return orphans, [job for job in items if job.workflow_id not in joined]


def _inputs(db: Database, ready: list[JobRecord]) -> dict[bool, dict[int, workflows.StepInput]]:
    """Read the input of each workflow, separately for items (True) and for other jobs (False)."""
    steps = [(job.workflow_id, job.is_item) for job in ready if job.workflow_id]
    return {
        of_items: workflows.step_inputs(
            db, [i for i, kind in steps if kind is of_items], of_items=of_items
        )
        for of_items in (False, True)
    }


class QueueSelector:
    def __init__(self) -> None:
        self._heads: Mapping[str, int] = {}
        self._served_at: dict[str, float] = {}
        self._now = 0.0
        self._starved: list[str] = []
        #: A job below this priority would jump ahead of work that is more urgent.
        self.min_priority = -100
        self._urgent: Mapping[str, datetime] = {}
        #: A job of that priority with a later `rank_at` than this would jump ahead of a deadline.
        self.max_rank_at: datetime | None = None

    def __bool__(self) -> bool:
        return bool(self._heads)

    def update(
        self, heads: Mapping[str, int], now: float, urgent: Mapping[str, datetime] | None = None
    ) -> None:
        """Take what a poll has found, as of the monotonic time `now`."""
        self._heads, self._now = heads, now
        self._urgent = {queue: at for queue, at in (urgent or {}).items() if queue in heads}
        self._served_at = {queue: self._served_at.get(queue, now) for queue in heads}
        self._starved = [q for q, at in self._served_at.items() if now - at > MAX_QUEUE_WAIT]
        self.min_priority = 101 if self._starved else max(heads.values(), default=-100)
        first = (at for queue, at in self._urgent.items() if heads[queue] >= self.min_priority)
        self.max_rank_at = min(first, default=None)

    def order(self) -> Iterator[tuple[str, int]]:
        """Yield each queue in claim order, with the number of queues that share the capacity."""
        heads, served_at, starved = self._heads, self._served_at, self._starved
        urgent = {queue: at.timestamp() for queue, at in self._urgent.items()}

        def place(queue: str) -> tuple[int, float, float]:
            if queue in starved:
                return -101, 0, served_at[queue]
            return -heads[queue], urgent.get(queue, math.inf), served_at[queue]

        queues = sorted(heads, key=place)
        for position, queue in enumerate(queues):
            rest = queues[position:]
            served_at[queue] = self._now
            yield (
                queue,
                len(rest) if queue in starved else sum(heads[q] == heads[queue] for q in rest),
            )


@dataclass(slots=True)
class Capacity:
    """How many jobs a process can take, and of which kinds."""

    worker_id: int
    lane: Lane
    queues: Queues
    room: int
    free_threads: int
    #: If False, a workflow's next job is not claimed ahead of jobs that are already ready.
    handlers_are_quick: bool
    paused: frozenset[str] = frozenset()
    #: Whether claiming stopped at a job with one attempt, because no thread was free for it.
    was_cut_short: bool = False
    #: False if `room` is a strict limit, as it is when the process is about to stop.
    may_exceed_room: bool = False

    @property
    def is_unmet(self) -> bool:
        """Whether the process would have taken another job."""
        return self.room > 0 and not self.was_cut_short

    def admits(self, job: JobRecord, *, replaces_a_claim: bool = False) -> bool:
        """Take up room for a job, if there is any. A job with one attempt is never prefetched."""
        if self.room <= 0 and not (
            replaces_a_claim and self.handlers_are_quick and self.may_exceed_room
        ):
            return False
        if self.free_threads <= 0 and read_options(job.options).at_most_once:
            self.was_cut_short = True
            return False
        self.room -= 1
        self.free_threads -= 1
        return True


def ready_jobs(db: Database, lanes: Mapping[Lane, Queues], count: int) -> list[JobRecord]:
    """Return the first jobs that are ready now, hooks before steps. Take no lock."""
    found = [
        job
        for lane, queues in lanes.items()
        for queue in jobs.poll(db, lane, queues).heads
        for job in jobs.next_ready(db, lane, queue, count, Lock.NONE)
    ]
    found.sort(key=lambda job: (not job.is_hook, -job.priority, job.rank_at, job.run_at, job.id))
    return found[:count]


def lock_by_queue(
    db: Database, capacity: Capacity, selector: QueueSelector
) -> tuple[list[JobRecord], bool]:
    """Lock as many ready jobs as there is room for. Also return whether that was all of them."""
    locked: list[JobRecord] = []
    is_all = capacity.room > 0
    for queue, sharers in selector.order() if capacity.room > 0 else ():
        share = math.ceil(capacity.room / sharers)
        found = jobs.next_ready(db, capacity.lane, queue, share, Lock.SKIP)
        is_all &= len(found) < share
        locked += takewhile(capacity.admits, found)
        if capacity.room <= 0:
            break
    return locked, is_all


def claim_by_id(db: Database, seen: JobRecord, worker_id: int) -> Claim | None:
    """Claim a job that `ready_jobs` has found, if it is still ready on the same queue."""
    return _claim_one(
        db,
        worker_id,
        lambda: [
            j for j in db.get(JOBS, [seen.id], Lock.SKIP) if j.ready and j.queue == seen.queue
        ],
    )


def claim_probe(db: Database, gate: int, worker_id: int, queues: Queues) -> Claim | None:
    """Claim the first blocked job at a gate, if it is on one of these queues or is a hook."""

    def lock() -> list[JobRecord]:
        found, on_hold = slots.first_waiting(db, gate, 1), paused(db)
        return [job for job in found if job.is_hook or is_served(job.queue, queues, on_hold)]

    if claim := _claim_one(db, worker_id, lock):
        claim.is_probe = True
    return claim


def _claim_one(db: Database, worker_id: int, lock: Callable[[], list[JobRecord]]) -> Claim | None:
    claims = db.transact(lambda: claim_jobs(db, Claimant(worker_id, clock.now()), lock()))
    return claims[0] if claims else None
