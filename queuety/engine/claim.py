"""Claiming jobs. `claim_jobs` claims stored jobs, and `Claimant.claim_new` claims new ones.

A worker chooses the jobs by queue. `--once` and the simulator choose them by id, because they run
only what was due when they started. A probe takes the first of some blocked jobs.
"""

import itertools
import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter

from queuety import clock, codec
from queuety.db import Database, jobs, slots, workflows
from queuety.db.backends.base import Lock
from queuety.db.lines import Lines, is_urgent
from queuety.db.queues import Queues, is_served, paused
from queuety.db.records import JobRecord, StepRecord
from queuety.db.tables import JOBS, SLIM_WORKFLOWS
from queuety.engine import debounce, limits
from queuety.engine.turns import LastServed, guess_last_served, take_turns
from queuety.jobs import lifecycle
from queuety.jobs.context import Claim
from queuety.jobs.options import Options, read_options
from queuety.statuses import Lane, Role
from queuety.workflows.context import WorkflowContext

_NO_WORKFLOW = workflows.StepInput(codec.EMPTY, None)
_WITHOUT_JOIN = Options(problem="The row that joins the items of its step has been deleted.")


class Claimant:
    """Claims jobs for one worker in one transaction, under a token that is never used again."""

    def __init__(self, worker_id: int) -> None:
        self._worker_id = worker_id
        self._token = secrets.randbits(63)
        self.now = clock.now()
        #: These are known even if the commit raises, so that they can be given back.
        self.claims: list[Claim] = []
        #: The monotonic time just before the commit.
        self.committing_at = math.inf

    def mark(self, job: JobRecord) -> None:
        lifecycle.claim(job, self._worker_id, self._token, self.now)

    def take(self, claims: list[Claim]) -> None:
        for claim in claims:
            self.mark(claim.job)
        self.claims += claims

    def claim_new(self, ctx: WorkflowContext, job: JobRecord) -> None:
        """Claim a job that this transaction has created and has not inserted yet."""
        run = ctx.run
        claim = Claim(job, read_options(job.options), ctx.input_of(job), run.nearest_deadline_at)
        if _keeps_its_workflow(claim):
            claim.run = run
        self.take([claim])


def claim_jobs(db: Database, claimant: Claimant, ready: list[JobRecord]) -> list[Claim]:
    """Claim jobs that the caller has locked, and read their inputs.

    Jobs whose states or arguments do not fit in one batch are left for a later claim.
    """
    claims, without_input = read_inputs(db, debounce.without_superseded(db, ready))
    orphans, without_join = _look_again(db, without_input)
    claims += [Claim(job, _WITHOUT_JOIN, codec.EMPTY, None) for job in without_join]
    claims.sort(key=attrgetter("job.priority"), reverse=True)
    claimant.take(claims)
    claimed = [claim.job for claim in claims]
    db.delete(JOBS, orphans)
    limits.free_slots_of_deleted(db, orphans, claimant.now)
    db.save(JOBS, claimed)
    limits.update_slots(db, claimed, claimant.now)
    return claims


def read_inputs(db: Database, ready: list[JobRecord]) -> tuple[list[Claim], list[JobRecord]]:
    """Return claims that are still to be marked, and the jobs whose input was not found."""
    found = {of_items: _inputs(db, ready, of_items) for of_items in (False, True)}
    room = workflows.BATCH_BYTES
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
            state = job.payload or given.state or ""
            claims.append(Claim(job, read_options(job.options), state, given.deadline_at))
    if db.DEFERS_WRITES:
        _add_workflows(db, claims)
    _add_recent_visits(db, claims)
    return claims, without_input


def _keeps_its_workflow(claim: Claim) -> bool:
    """Return whether a claim is of an atomic step, beside which no other job moves its workflow."""
    return claim.options.atomic and claim.job.role is Role.STEP and claim.job.item is None


def _add_workflows(db: Database, claims: list[Claim]) -> None:
    """Read the workflows of atomic steps in one statement, so that no step must read its own."""
    wanted = {claim.job.workflow_id or 0: claim for claim in claims if _keeps_its_workflow(claim)}
    for run in db.get(SLIM_WORKFLOWS, wanted):
        wanted[run.id].run = run


def _add_recent_visits(db: Database, claims: list[Claim]) -> None:
    """Read the last visits of all claimed functions at once, to save most of them a query."""
    wanted = {c.job.workflow_id or 0: c for c in claims if c.job.is_function and c.job.visit}
    found: dict[int, list[StepRecord]] = {workflow_id: [] for workflow_id in wanted}
    for record in workflows.recent_visits(db, {i: c.job.visit for i, c in wanted.items()}):
        found[record.workflow_id].append(record)
    for workflow_id, claim in wanted.items():
        claim.recent_visits = found[workflow_id]


def _look_again(db: Database, missed: list[JobRecord]) -> tuple[list[JobRecord], list[JobRecord]]:
    """Query again. Return the jobs whose workflow is deleted, and the items whose join is.

    On PostgreSQL, a query that has waited for a table to be rewritten finds that table empty.
    """
    if not missed:
        return [], []
    existing = workflows.sizes_of(db, {job.workflow_id or 0 for job in missed})
    items = [job for job in missed if job.is_item and job.workflow_id in existing]
    joined = _inputs(db, items, of_items=True)
    orphans = [job for job in missed if job.workflow_id not in existing]
    return orphans, [job for job in items if job.workflow_id not in joined]


def _inputs(db: Database, ready: list[JobRecord], of_items: bool) -> dict[int, workflows.StepInput]:
    """Read the input of each workflow, either for its items or for its other jobs."""
    ids = [job.workflow_id for job in ready if job.workflow_id and job.is_item is of_items]
    return workflows.step_inputs(db, ids, of_items=of_items)


@dataclass(slots=True)
class Capacity:
    """How many jobs a process can take in one transaction, and of which kinds."""

    claimant: Claimant
    lane: Lane
    queues: Queues
    room: int
    free_threads: int
    #: If False, a workflow's next job is not claimed ahead of jobs that are already ready.
    handlers_are_quick: bool
    paused: frozenset[str] = frozenset()
    #: A job below this priority would go ahead of more important work, so it must use its queue.
    min_priority: int = -100
    #: Whether claiming stopped at a job with one attempt, because no thread was free for it.
    was_cut_short: bool = False
    #: False if `room` is a strict limit, as it is when the process is about to stop.
    may_exceed_room: bool = False
    #: Whether a work cycle has claimed every job that was ready, and had room for more.
    took_all: bool = False

    def may_claim(self, job: JobRecord) -> bool:
        """Return whether a job that has just become ready is one that a poll could give it next."""
        return (
            bool(job.ready)
            and job.lane is self.lane
            and job.priority >= self.min_priority
            and is_served(job.queue, self.queues, self.paused)
        )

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


def ready_jobs(
    db: Database,
    lanes: Mapping[Lane, Queues],
    count: int,
    last_served: defaultdict[str, LastServed] | None = None,
) -> list[JobRecord]:
    """Return the first jobs that are ready now, hooks before steps. Take no lock.

    To let tenants go on taking turns from one call to the next, pass the same `last_served`.
    """
    found: list[JobRecord] = []
    for lane, queues in lanes.items():
        lines = Lines.of_lane(lane)
        for queue, head in jobs.poll(db, lane, queues).heads.items():
            if len(first := lines.first(db, queue, count, Lock.NONE)) == count:
                served = {} if last_served is None else last_served[queue]
                if last_served is None and head.is_shared:
                    served = guess_last_served(db, head.priority)
                turns = take_turns(
                    db, lines, queue, head.priority, count, served, Lock.NONE, turns=count
                )
                first = [job for turn in turns for job in turn.jobs]
            found += first
    found.sort(key=lambda job: (job.rank_at, job.run_at, job.id))
    is_shared = len({job.tenant for job in found}) > 1
    _alternate(found, lambda job: (job.tenant, is_shared and is_urgent(job)))
    if is_shared:
        found.sort(key=is_urgent, reverse=True)
        _alternate(found, is_urgent)
    return found[:count]


def _alternate(found: list[JobRecord], kind_of: Callable[[JobRecord], object]) -> None:
    """Put hooks and high priorities first. Within a priority, let each kind of job take turns."""
    turns = defaultdict[object, Iterator[int]](itertools.count)
    found.sort(
        key=lambda j: (not j.is_hook, -j.priority, next(turns[j.is_hook, j.priority, kind_of(j)]))
    )


def claim_by_id(db: Database, seen: JobRecord, worker_id: int) -> Claim | None:
    """Claim a job that `ready_jobs` has found, if it is still ready on the same queue."""

    def lock() -> list[JobRecord]:
        return [j for j in db.get(JOBS, [seen.id], Lock.SKIP) if j.ready and j.queue == seen.queue]

    return _claim_one(db, worker_id, lock)


def claim_probe(db: Database, gate: int, worker_id: int, queues: Queues) -> Claim | None:
    """Claim the first blocked job at a gate, if it is on one of these queues or is a hook."""

    def lock() -> list[JobRecord]:
        found, on_hold = slots.first_waiting(db, gate, 1), paused(db)
        return [job for job in found if job.is_hook or is_served(job.queue, queues, on_hold)]

    if claim := _claim_one(db, worker_id, lock):
        claim.is_probe = True
    return claim


def _claim_one(db: Database, worker_id: int, lock: Callable[[], list[JobRecord]]) -> Claim | None:
    claims = db.transact(lambda: claim_jobs(db, Claimant(worker_id), lock()))
    return claims[0] if claims else None
