"""The rules for a job that this code cannot run or record. No I/O.

A blocked job is pending, and waits at a gate whose id is negative. Jobs that are blocked for one
cause share a gate, so a worker needs to try only one of them to know that it can run them all.
"""

from queuety.db.records import JobRecord
from queuety.text import number_for

#: How a blocked job's `error_message` begins.
PREFIX = "Blocked: "
#: Marks a `result` that is an outcome waiting to be recorded. No encoded value begins like this.
KEPT = "!"


def is_blocked(gate: int | None) -> bool:
    return gate is not None and gate < 0


def gate_for(job: JobRecord, reason: str) -> int:
    """Return the gate id for a blocked job and its reason. The id is an odd number for a hook.

    A job with an outcome to record has a gate to itself.
    """
    own = (job.workflow_id, job.id) if has_kept_outcome(job.result) else None
    number = number_for(job.queue, job.handler, job.options, reason, own) // 4
    return -2 * number - (1 if job.is_hook else 2)


def has_kept_outcome(result: str | None) -> bool:
    return result is not None and result.startswith(KEPT)
