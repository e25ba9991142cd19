"""Reading the jobs that are next in line, in a queue or at a gate.

No ORDER BY names a column that is fixed already, because MariaDB would sort.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple

from queuety.db.backends.base import Database, Lock
from queuety.db.queues import (
    IN_LINE,
    READY,
    WITHIN_TENANT,
    Queues,
    is_ready_sql,
    names_with_jobs_ready,
)
from queuety.db.records import JobRecord, Row
from queuety.db.tables import JOBS, read_instant
from queuety.statuses import HOOK_QUEUE, UNRANKED, JobStatus, Lane, Role

#: Up to this many queues, a poll has a subquery for each. Past it, it lists the queues first.
MAX_PROBES = 20

URGENT_AT = "queuety_job_urgent_at"
URGENT = "queuety_job_urgent"
_URGENT_IN_LINE = "urgent_line = %s AND priority = %s"


def is_urgent(job: JobRecord) -> bool:
    """Return whether a deadline has moved a job ahead of its due time."""
    return job.rank_at < job.run_at


def newly_urgent(db: Database, now: datetime, count: int) -> list[JobRecord]:
    where = f"urgent_at <= %s ORDER BY urgent_at LIMIT {count:d}"
    return db.select(JOBS, URGENT_AT, where, [db.instant(now)], Lock.SKIP)


def last_completed(db: Database, priority: int) -> list[JobRecord]:
    """Return the last few jobs to have completed, oldest first, if they have this priority."""
    where = (
        f"status = '{JobStatus.COMPLETED}' AND role = %s AND finished_at IS NOT NULL "
        "ORDER BY finished_at DESC LIMIT 16"
    )
    roles = [(str(Role.JOB),), (str(Role.STEP),)]
    found = db.select_each(JOBS, "queuety_job_finished", where, roles, Lock.NONE)
    return sorted((j for j in found if j.priority == priority), key=attrgetter("finished_at"))


class Urgency(NamedTuple):
    in_line: bool
    #: Whether any job, in whichever line, has become urgent and is not yet ranked so.
    is_new: bool


@dataclass(frozen=True, slots=True)
class Lines:
    """The queues of one lane, or the gates. `column` tells one line from another."""

    index: str
    column: str
    where: str = "TRUE"
    #: What comes before a line's name in a job's `urgent_line`.
    prefix: str = ""

    @classmethod
    def of_lane(cls, lane: Lane) -> "Lines":
        return cls(READY, "queue", is_ready_sql(lane), f"{lane} ")

    def first_of_each(
        self, db: Database, counts: Mapping[Any, int], lock: Lock
    ) -> dict[Any, list[JobRecord]]:
        """Return the first jobs of several lines, with no regard for turns."""
        where = f"{self.where} AND {self.column} = %s ORDER BY {IN_LINE} LIMIT %s"
        found = db.select_each(JOBS, self.index, where, [*counts.items()], lock)
        if len(counts) == 1:
            return dict.fromkeys(counts, found)
        lines: dict[Any, list[JobRecord]] = {line: [] for line in counts}
        for job in sorted(found, key=lambda j: (-j.priority, j.tenant, j.rank_at, j.run_at, j.id)):
            lines[getattr(job, self.column)].append(job)
        return lines

    def first(
        self,
        db: Database,
        line: object,
        count: int,
        lock: Lock,
        except_ids: Collection[int] = (),
        after_tenant: tuple[int, str] | None = None,
    ) -> list[JobRecord]:
        """Return the first jobs of a line, or those at a priority that follow a tenant's jobs."""
        where, params, order = f"{self.where} AND {self.column} = %s", [line], IN_LINE
        if after_tenant:
            where, order = f"{where} AND priority = %s AND tenant > %s", f"tenant, {WITHIN_TENANT}"
            params += after_tenant
        others, ids = _other_than(db, except_ids)
        where = f"{where} {others} ORDER BY {order} LIMIT %s"
        return db.select(JOBS, self.index, where, [*params, *ids, count], lock)

    def urgency(self, db: Database, line: object, priority: int, now: datetime) -> Urgency:
        """Return what is urgent at a priority. Nothing counts unless several tenants wait there."""
        tenant = (
            f"SELECT tenant FROM {JOBS.name} {db.index_hint(self.index)} "
            f"WHERE {self.where} AND {self.column} = %s AND priority = %s ORDER BY tenant"
        )
        urgent = f"SELECT 1 FROM {JOBS.name} {db.index_hint(URGENT)} WHERE {_URGENT_IN_LINE}"
        newly = f"SELECT 1 FROM {JOBS.name} {db.index_hint(URGENT_AT)} WHERE urgent_at <= %s"
        [(is_shared, has_urgent, has_new)] = db.fetch(
            f"SELECT ({tenant} LIMIT 1) <> ({tenant} DESC LIMIT 1), "
            f"({urgent} ORDER BY tenant LIMIT 1), ({newly} ORDER BY urgent_at LIMIT 1)",
            [*[line, priority] * 2, f"{self.prefix}{line}", priority, db.instant(now)],
        )
        return Urgency(bool(is_shared and has_urgent), bool(is_shared and has_new))

    def urgent(
        self,
        db: Database,
        line: object,
        priority: int,
        after_tenant: str | None,
        except_ids: Collection[int],
        count: int,
        lock: Lock,
    ) -> list[JobRecord]:
        """Return the urgent jobs at a priority that follow a tenant's, or else the first ones.

        Release 0.2.0 does not update `urgent_line`, so a job that it has moved may be among them.
        """
        others, ids = _other_than(db, except_ids)

        def read(operator: str, tenant: str) -> list[JobRecord]:
            where = (
                f"{_URGENT_IN_LINE} AND tenant {operator} %s {others} "
                f"ORDER BY tenant, {WITHIN_TENANT} LIMIT %s"
            )
            params = [f"{self.prefix}{line}", priority, tenant, *ids, count]
            return db.select(JOBS, URGENT, where, params, lock)

        return (after_tenant is not None and read(">", after_tenant)) or read(">=", "")


def _other_than(db: Database, ids: Collection[int]) -> tuple[str, list[str]]:
    among, params = db.among_bound(ids)
    return (f"AND NOT (id {among})", params) if ids else ("", [])


@dataclass(frozen=True, slots=True)
class Head:
    """The front of a queue: the highest priority that is ready, and who waits at that priority."""

    priority: int
    #: The `rank_at` of the first job, if that job is urgent.
    urgent_at: datetime | None = None
    has_tenant: bool = False
    #: Whether several tenants have jobs, and so must take turns.
    is_shared: bool = False


class HeadSearch:
    """Finds the head of each queue that has ready jobs. Its `probes` go in the poll's statement."""

    def __init__(self, db: Database, lane: Lane, queues: Queues, expected: Collection[str]) -> None:
        self._db, self._lane, self._queues = db, lane, queues
        self._ready = f"{db.index_hint(READY)} WHERE {is_ready_sql(lane)}"
        self._is_crowded = len(expected if queues is None else queues) > MAX_PROBES
        if self._is_crowded:
            self.starts, operators = [], []
        elif queues is None:
            self.starts, operators = [HOOK_QUEUE, *expected], [">=", *[">"] * len(expected)]
        else:
            self.starts, operators = [*queues], ["="] * len(queues)
        self.probes = [f"(SELECT {self._head()} FROM {self._first(each)})" for each in operators]

    def finish(self, found: list[str | None]) -> dict[str, Head]:
        """Return the heads, given what `probes` have found. It may take more statements."""
        heads, asked = dict[str, Head](), set(self.starts[1:])
        while found and not self._is_crowded:
            for queue, head in _read_heads([found.pop()]):
                heads[queue] = head
                if self._queues is None and queue not in asked:
                    asked.add(queue)
                    sql = f"SELECT {self._head()} FROM {self._first('>')}"
                    found += [text for (text,) in self._db.fetch(sql, [queue])]
            self._is_crowded = len(heads) > MAX_PROBES
        if not self._is_crowded:
            return heads
        names = self._queues or names_with_jobs_ready(self._db, self._lane)
        groups: list[Row] = [(name,) for name in names]
        return dict(_read_heads(self._db.fetch_each(self._head(), self._first("="), groups)))

    def _first(self, operator: str) -> str:
        order = f"{'' if operator == '=' else 'queue, '}priority DESC, tenant, rank_at"
        return f"{JOBS.name} head {self._ready} AND queue {operator} %s ORDER BY {order} LIMIT 1"

    def _head(self) -> str:
        """Return SQL for one text with a job's priority, tenants, rank if urgent, and queue."""
        db = self._db
        last_tenant = (
            f"SELECT tenant FROM {JOBS.name} {self._ready} "
            "AND queue = head.queue AND priority = head.priority "
            f"{db.correlated_order('queue DESC, priority', 'tenant DESC')} LIMIT 1"
        )
        tenants = f"CASE ({last_tenant}) WHEN '' THEN 'none' WHEN tenant THEN 'one' ELSE 'more' END"
        rank = f"REPLACE({db.INSTANT_AS_TEXT.format('rank_at')}, ' ', 'T')"
        if_urgent = f"CASE WHEN rank_at < run_at THEN {rank} ELSE '' END"
        join = db.JOINED.format
        return join("priority", join(tenants, join(if_urgent, "queue")))


def _read_heads(texts: Iterable[str | None]) -> Iterable[tuple[str, Head]]:
    for text in filter(None, texts):
        priority, tenants, rank_at, queue = text.split(" ", 3)
        urgent_at = at if rank_at and (at := read_instant(rank_at)) > UNRANKED else None
        yield queue, Head(int(priority), urgent_at, tenants != "none", tenants == "more")
