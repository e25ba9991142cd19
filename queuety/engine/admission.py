"""Admitting jobs through the gates of their limits.

One transaction serves any number of gates in a fixed number of statements. Only a gate at which
several tenants wait costs more, because the tenants take turns.
"""

import json
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import takewhile

from queuety import clock
from queuety.db import Database, slots
from queuety.db.backends.base import Lock
from queuety.db.records import JobRecord, LimitRecord, SlotRecord
from queuety.db.tables import JOBS, LIMITS, SLOTS, STATELESS_WORKFLOWS
from queuety.engine.claim import Capacity, read_inputs
from queuety.engine.limits import gate_of, gates_after, new_slot, reminder
from queuety.engine.turns import LastServed, Position, Turn, make_urgent, take_turns
from queuety.jobs import lifecycle
from queuety.jobs.limits import gates
from queuety.jobs.options import read_options
from queuety.statuses import Role
from queuety.workflows import urgency

BATCH = 500
#: A slot may be held for long, so turns at a gate are shorter than those in a queue.
TURNS = 32
#: How soon to return for jobs that another transaction had locked.
RETRY_INTERVAL = timedelta(seconds=0.05)


@dataclass(slots=True)
class Opening:
    """A limit that an admission has locked, and the first jobs that wait at its gate."""

    limit: LimitRecord
    capacity: int
    #: How many jobs are read. If fewer are found, no other job waits, unless it is locked.
    wanted: int = 0
    waiting: list[JobRecord] = field(default_factory=list)
    #: How many of `waiting` have been given a slot.
    passed: int = 0
    is_full: bool = False
    #: The turns in which `waiting` was read, if several tenants wait.
    turns: list[Turn] = field(default_factory=list)

    @property
    def admitted(self) -> list[JobRecord]:
        return self.waiting[: self.passed]

    def fill(self) -> None:
        """Give slots to the first jobs, each judged by the limit that it was dispatched with."""
        for job in self.waiting:
            if self.limit.used >= (capacity := gate_of(job, self.limit.id).capacity):
                self.is_full = True
                return
            self.capacity = capacity
            self.limit.used += 1
            self.passed += 1

    def record_turns(self) -> None:
        """Note in the limit's row whose turn is next. Only jobs that have passed use up a turn."""
        last_served, left = _read_last_served(self.limit), self.passed
        for turn in self.turns:
            if left > 0:
                turn._replace(jobs=turn.jobs[:left]).record(last_served)
            left -= len(turn.jobs)
        self.limit.last_served = json.dumps(last_served)


def admit(db: Database, capacity: Capacity | None = None) -> list[JobRecord] | None:
    """Admit one batch. Return the jobs that have passed a gate, or None if no slot was due.

    It deletes the slots that are due, and gives new slots to the jobs that are next in line. A
    worker passes its `capacity`, to claim those jobs without a poll and a cycle.
    """

    def work() -> list[JobRecord] | None:
        if not (due := slots.free_by(db, clock.now(), BATCH)):
            return None
        openings = _lock_limits(db, due)
        _read_waiting(db, openings)
        _let_tenants_take_turns(db, openings)
        now = clock.now()  # The locks may have taken a while.
        for opening in openings:
            opening.fill()
            for job in opening.admitted:
                _pass(job, opening.limit.id)
        admitted = [job for opening in openings for job in opening.admitted]
        if capacity:
            _claim(db, admitted, capacity, now)
        _join_next_lines(db, [job for job in admitted if job.gate], now)
        db.delete(SLOTS, due)
        _write(db, openings, admitted, now)
        if capacity:
            capacity.claimant.committing_at = time.monotonic()
        return admitted

    return db.transact(work, batched=True, retried=capacity is None)


def _claim(db: Database, admitted: list[JobRecord], capacity: Capacity, now: datetime) -> None:
    # A job with several gates has other slots, and a debounced job may have to be cancelled.
    # Both could mean waiting for a row, which is not allowed while limits are locked.
    jobs = [
        job
        for job in admitted
        if capacity.may_claim(job)
        and len(gates(job.limits or "")) == 1
        and not (job.unique_digest and read_options(job.options).debounce)
    ]
    jobs.sort(key=lambda job: -job.priority)
    capacity.claimant.now = now
    capacity.claimant.take(read_inputs(db, list(takewhile(capacity.admits, jobs)))[0])


def _lock_limits(db: Database, due: list[SlotRecord]) -> list[Opening]:
    capacities = {slot.gate: slot.capacity for slot in sorted(due, key=lambda s: s.capacity)}
    freed = Counter(slot.gate for slot in due if slot.job_id)
    limits = slots.lock_limits(db, capacities)
    for limit in limits:
        limit.used -= freed[limit.id]
    return [Opening(limit, capacities[limit.id]) for limit in limits]


def _read_waiting(db: Database, openings: list[Opening]) -> None:
    for each in openings:
        # Read one job more than fits, since it may have been dispatched under a wider limit.
        room = each.capacity - each.limit.used
        each.wanted = 1 + max(0, room)
    wide = [each for each in openings if each.wanted > 2]
    for each in wide:
        each.wanted = min(each.wanted, max(2, BATCH // len(wide)))
    counts = {each.limit.id: each.wanted for each in openings}
    found = slots.GATES.first_of_each(db, counts, Lock.SKIP)
    for each in openings:
        each.waiting = found[each.limit.id]


def _let_tenants_take_turns(db: Database, openings: list[Opening]) -> None:
    """Read the jobs again, in turns, at each gate where they are not all of one tenant."""
    in_use = [each for each in openings if each.waiting and each.limit.used < each.capacity]
    lasts = [each.waiting[-1] for each in in_use if len(each.waiting) == each.wanted]
    with_later_tenant = set(slots.with_later_tenant(db, lasts))
    for each in in_use:
        gate_id, first = each.limit.id, each.waiting[0]
        all_fit = len(each.waiting) <= min(each.wanted - 1, each.capacity - each.limit.used)
        is_mixed = not all_fit and any(job.tenant != first.tenant for job in each.waiting)
        if is_mixed or gate_id in with_later_tenant:
            served = _read_last_served(each.limit)
            each.turns += take_turns(
                db,
                slots.GATES,
                gate_id,
                first.priority,
                each.wanted,
                served,
                Lock.SKIP,
                turns=TURNS,
            )
            each.waiting = [job for turn in each.turns for job in turn.jobs]


def _join_next_lines(db: Database, jobs: list[JobRecord], now: datetime) -> None:
    """Put jobs at the back of their next gates' lines, unless deadlines make them urgent."""
    ids = {job.workflow_id for job in jobs if job.workflow_id and job.role is Role.STEP}
    runs = {run.id: run for run in db.get(STATELESS_WORKFLOWS, ids)}
    for job in jobs:
        if job.role is Role.STEP and (run := runs.get(job.workflow_id or 0)):
            job.rank_at = urgency.rank_of_step(run, now, now)
        else:
            job.rank_at = lifecycle.rank(now, job.expires_at)
        if job.rank_at < now:
            make_urgent(job)


def _write(db: Database, openings: list[Opening], admitted: list[JobRecord], now: datetime) -> None:
    limits = [each.limit for each in openings]
    added = [
        new_slot(job, gate_of(job, each.limit.id), now)
        for each in openings
        for job in each.admitted
    ]
    with_room = {}
    for each in openings:
        if each.turns:
            each.record_turns()
        if not each.is_full and len(each.waiting) == each.wanted:
            added.append(reminder(each.limit.id, each.capacity, now))
        elif not each.is_full and each.limit.used < each.capacity:
            with_room[each.limit.id] = each.capacity
    db.save(LIMITS, [limit for limit in limits if limit.used])
    db.delete(LIMITS, [limit for limit in limits if not limit.used])
    db.save(JOBS, admitted)
    skipped = slots.with_jobs_waiting(db, with_room)
    added += [reminder(i, with_room[i], now + RETRY_INTERVAL) for i in skipped]
    next_gates = {gate_of(job, job.gate) for job in admitted if job.gate}
    added += [reminder(gate.id, gate.capacity, now) for gate in next_gates]
    db.insert(SLOTS, added, ids=False)
    if any(job.worker_id is None for job in admitted):
        db.notify()


def _pass(job: JobRecord, gate_id: int) -> None:
    if ahead := gates_after(job, gate_id):
        job.gate = ahead[0].id
    else:
        # It holds slots while it waits in its queue, so there it goes by its due time again.
        job.gate, job.ready, job.rank_at = None, True, min(job.rank_at, job.run_at)


def _read_last_served(limit: LimitRecord) -> LastServed:
    """Return whose turn it was. If the column is damaged, turns begin again with the first."""
    found: LastServed = {}
    with suppress(AttributeError, ValueError):
        for priority, position in json.loads(limit.last_served or "{}").items():
            match position:
                case [str() as tenant, str() | None as urgent_tenant, int() as owed]:
                    found[int(priority)] = Position(tenant, urgent_tenant, owed)
                case str():  # As release 0.2.0 stored it.
                    found[int(priority)] = Position(position)
    return found
