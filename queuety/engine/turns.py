"""Tenants take turns in a line, within each priority.

A line's index has each tenant's jobs together. So a turn is one read that starts after the tenant
who was served last, and its cost does not depend on anybody's backlog.
"""

import math

from queuety.db import Database, jobs
from queuety.db.backends.base import Lock
from queuety.db.lines import Lines
from queuety.db.records import JobRecord

#: The tenant that a line served last, at each priority.
LastServed = dict[int, str]

#: A batch is divided into this many turns. Each is a statement, and a few milliseconds of work.
TURNS = 8


def guess_last_served(db: Database, priority: int) -> LastServed:
    """Return where a new process takes up the turns: after the tenant whose job completed last.

    If each began with the first tenant, short-lived processes would never reach the last.
    """
    job = jobs.last_completed(db)
    return {priority: job.tenant} if job else {}


def take_turns(
    db: Database,
    lines: Lines,
    line: object,
    priority: int,
    count: int,
    last_served: LastServed,
    lock: Lock,
    *,
    turns: int = TURNS,
    taken: list[JobRecord] | None = None,
) -> list[JobRecord]:
    """Return up to `count` jobs in the order of their turns, and update `last_served`.

    `priority` is the highest that is thought to be in the line. `taken` are jobs from the front of
    the line that the caller has read already. They are part of the result.
    """
    taken, size = taken or [], math.ceil(count / turns)
    # A read after the last tenant can meet only the caller's jobs, until the turns wrap around.
    may_repeat = bool(taken)
    while (wanted := min(size, count - len(taken))) > 0:
        ids = [job.id for job in taken]
        found, last = [], last_served.get(priority)
        if last is not None:
            found = lines.first(db, line, wanted, lock, ids if may_repeat else (), (priority, last))
        if not found:
            if not (found := lines.first(db, line, wanted, lock, ids)):
                break
            if found[0].priority != priority:
                priority, size = found[0].priority, math.ceil(count / turns)
                continue
            found, may_repeat = [job for job in found if job.priority == priority], True
            if found[0].tenant == last:  # No other tenant is left at this priority.
                size = count
        taken += found
        last_served[priority] = found[-1].tenant
    return taken
