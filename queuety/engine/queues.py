"""Which queues a worker serves next, and how many jobs it takes from each."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from itertools import groupby

from queuety.db import Database
from queuety.db.backends.base import Lock
from queuety.db.lines import Head, Lines, is_urgent
from queuety.db.records import JobRecord
from queuety.engine.turns import LastServed, guess_last_served, take_turns
from queuety.statuses import UNRANKED

#: A queue that has been passed over for this many seconds goes first, whatever its priority.
MAX_QUEUE_WAIT = 1.0
_ABOVE_ALL = 101
#: Urgent work and other work count as competing while both are among this many jobs last taken.
_RECENT = 64


class QueueSelector:
    def __init__(self) -> None:
        self.heads: dict[str, Head] = {}
        self._served_at: dict[str, float] = {}
        self._last_served: dict[str, LastServed] = {}
        #: Whether each of the last jobs that were taken in turns was urgent.
        self._were_urgent: list[bool] = []
        self._is_new = True
        self._now = 0.0
        self._starved: set[str] = set()
        #: A job below this priority would jump ahead of work that is more urgent.
        self.min_priority = -100
        #: A job of that priority with a later `rank_at` than this would jump ahead of a deadline.
        self.max_rank_at: datetime | None = None
        #: Whether a tenant has jobs of that priority, which must not wait for another's workflows.
        self.has_tenants = False

    def __bool__(self) -> bool:
        return bool(self.heads)

    def update(self, heads: Mapping[str, Head], now: float) -> None:
        """Take what a poll has found, as of the monotonic time `now`."""
        self.heads, self._now = dict(heads), now
        self._served_at = {queue: self._served_at.get(queue, now) for queue in heads}
        self._last_served = {q: last for q, last in self._last_served.items() if q in heads}
        self._starved = {q for q, at in self._served_at.items() if now - at > MAX_QUEUE_WAIT}
        highest = max((head.priority for head in heads.values()), default=-100)
        self.min_priority = _ABOVE_ALL if self._starved else highest
        first = [head for head in heads.values() if head.priority >= self.min_priority]
        self.max_rank_at = min((head.urgent_at for head in first if head.urgent_at), default=None)
        if any(head.is_shared for head in first) and len(set(self._were_urgent)) > 1:
            # Next steps must take turns too, or long workflows would get more than their half.
            self.max_rank_at = UNRANKED
        self.has_tenants = any(head.has_tenant for head in first)

    def expect_new_jobs(self) -> None:
        """Note that jobs have been added since the poll, which may be another tenant's."""
        for queue, head in self.heads.items():
            if head.has_tenant:
                self.heads[queue] = replace(head, is_shared=True)

    def lock(self, db: Database, lines: Lines, count: int) -> list[JobRecord]:
        """Lock up to `count` ready jobs. A queue that has run out is dropped from `heads`."""
        locked: list[JobRecord] = []
        for queues in self._groups():
            each, more = divmod(count - len(locked), len(queues))
            shares = {
                queue: each + (n < more) for n, queue in enumerate(queues) if each or n < more
            }
            for queue, found in self._read(db, lines, shares).items():
                locked += found
                self._served_at[queue] = self._now
                if len(found) < shares[queue]:
                    del self.heads[queue]
            if any(queue in self.heads for queue in queues if queue not in self._starved):
                break
        return locked

    def _groups(self) -> Iterator[list[str]]:
        """Yield the queues that share the room equally, in the order in which they are served."""

        def place(queue: str) -> tuple[int, float, float]:
            head, served_at = self.heads[queue], self._served_at[queue]
            if queue in self._starved:
                return -_ABOVE_ALL, 0, served_at
            urgent_at = head.urgent_at.timestamp() if head.urgent_at else math.inf
            return -head.priority, urgent_at, served_at

        places = sorted((place(queue), queue) for queue in self.heads)
        for _, group in groupby(places, key=lambda each: each[0][0]):
            yield [queue for _, queue in group]

    def _read(
        self, db: Database, lines: Lines, shares: Mapping[str, int]
    ) -> dict[str, list[JobRecord]]:
        unshared = {queue: n for queue, n in shares.items() if not self.heads[queue].is_shared}
        found = lines.first_of_each(db, unshared, Lock.SKIP)
        for queue, count in shares.items():
            first, priority = found.get(queue, []), self.heads[queue].priority
            if queue in unshared and len(first) < count:
                continue
            if first and first[-1].priority >= priority:
                continue
            # The poll has not looked at lower priorities, so those may be shared as well.
            taken = [job for job in first if job.priority >= priority]
            priority = first[len(taken)].priority if first else priority
            served = self._last_served.setdefault(queue, {})
            if self._is_new and queue not in unshared:
                served |= guess_last_served(db, priority)
                self._is_new = False
            turns = take_turns(db, lines, queue, priority, count, served, Lock.SKIP, taken=taken)
            found[queue] = taken + [job for turn in turns for job in turn.jobs]
            self._were_urgent = [*self._were_urgent[-_RECENT:], *map(is_urgent, found[queue])]
        return {queue: found[queue] for queue in shares}
