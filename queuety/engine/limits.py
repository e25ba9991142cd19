"""Keeping the slots of limits in step with the jobs that hold them.

A job that waits at a gate is outside the index that claims read. A transaction that frees a
slot, or adds a waiting job, writes a due `Slot` row. `admit` then lets in as many as fit.
"""

from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from itertools import dropwhile

from queuety import clock
from queuety.db import Database, slots
from queuety.db.records import UNSAVED, JobRecord, SlotRecord
from queuety.db.tables import JOBS, LIMITS, SLOTS
from queuety.jobs.limits import Gate, gates

#: An attempt starts at most this long after its claim. Its outcome gives the exact time.
START_MARGIN = timedelta(seconds=0.1)


def update_slots(db: Database, jobs: Iterable[JobRecord], now: datetime) -> bool:
    """Update the slots of jobs that have been written. Return whether workers should poll."""
    limited = [job for job in jobs if job.limits]
    if not limited:
        return False
    stored = {job.id: job for job in limited if job.stored}
    in_use = slots.of_jobs(db, stored)
    for slot in in_use:
        _follow(slot, stored[slot.job_id or 0], now)
    db.save(SLOTS, in_use)
    reached = {
        gate_of(job, job.gate)
        for job in limited
        if job.gate and job.gate > 0 and job.gate != JOBS.stored_value(job, "gate")
    }
    db.insert(SLOTS, [reminder(gate.id, gate.capacity, now) for gate in reached], ids=False)
    return bool(reached) or any(slot.free_at for slot in in_use)


def new_slot(job: JobRecord, gate: Gate, now: datetime) -> SlotRecord:
    """Return the slot of a job that has just passed a gate, and may have been claimed too."""
    slot = SlotRecord(UNSAVED, gate.id, gate.capacity, job.id)
    if job.worker_id is not None:
        _follow(slot, job, now)
    return slot


def _follow(slot: SlotRecord, job: JobRecord, now: datetime) -> None:
    per = gate_of(job, slot.gate).per
    spent_until = job.started_at + timedelta(seconds=per) if per and job.started_at else None
    if slot.worker_id is None and job.worker_id is not None:
        slot.worker_id, slot.free_at = job.worker_id, spent_until and spent_until + START_MARGIN
    elif slot.worker_id != job.worker_id:
        slot.worker_id, slot.free_at = None, spent_until or now
    elif slot.worker_id is None and not _is_on_its_way(job, slot):
        slot.free_at = now


def _is_on_its_way(job: JobRecord, slot: SlotRecord) -> bool:
    """Return whether the job has passed this slot's gate, and is still waiting to run."""
    return bool(job.ready) or job.gate in [gate.id for gate in gates_after(job, slot.gate)]


def gates_after(job: JobRecord, gate_id: int) -> list[Gate]:
    return [*dropwhile(lambda gate: gate.id != gate_id, gates(job.limits or ""))][1:]


def free_slots_of_deleted(db: Database, jobs: Collection[JobRecord], now: datetime) -> None:
    in_use = slots.of_jobs(db, [job.id for job in jobs if job.limits])
    for slot in in_use:
        slot.free_at = slot.free_at or now
    db.save(SLOTS, in_use)


def recount_limits(db: Database) -> int:
    """Mend the limits whose rows or slots have been damaged, and return how many there were."""

    def recount() -> int:
        locked = slots.lock_limits(db, suspects)
        counts = slots.miscounted_limits(db)
        wrong = [limit for limit in locked if limit.id in counts]
        for limit in wrong:
            limit.used = counts[limit.id]
        db.save(LIMITS, wrong)
        db.insert(SLOTS, [reminder(limit.id, 1, clock.now()) for limit in locked], ids=False)
        db.notify()
        return len(wrong)

    return db.transact(recount) if (suspects := slots.miscounted_limits(db)) else 0


def gate_of(job: JobRecord, gate_id: int) -> Gate:
    """Return the job's gate with this id. If `limits` lacks it, return a gate of capacity 1."""
    for gate in gates(job.limits or ""):
        if gate.id == gate_id:
            return gate
    return Gate(gate_id, 1, None)


def reminder(gate_id: int, capacity: int, at: datetime) -> SlotRecord:
    """Return a slot with no job, which only makes a worker look at the gate at that time."""
    return SlotRecord(UNSAVED, gate_id, capacity, None, at)
