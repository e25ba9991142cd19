"""Finding the blocked jobs that this process can run, and offering them again.

A process claims one job from each blocked gate as a probe, which loads the handler and does not
call it. If the probe succeeds, the process releases the gate's other jobs.
"""

import math
import time

from queuety.db import Database, jobs, slots
from queuety.db.queues import Queues
from queuety.db.workflows import BATCH_ROWS
from queuety.engine import timers
from queuety.engine.claim import claim_probe
from queuety.jobs import blocking
from queuety.jobs.context import Claim, ClaimKey
from queuety.jobs.lifecycle import Ending, Outcome
from queuety.statuses import Lane

#: How often to look for blocked jobs, while there are any.
LOOK_INTERVAL = 0.25
#: How long to wait before trying a cause again. A row may be repaired, or an import may work later.
PROBE_INTERVAL = 60.0
#: How soon to try again if no job could be claimed, as when another worker had locked them.
UNCLAIMED_INTERVAL = 1.0


def release(db: Database, gate: int) -> bool:
    """Queue one batch of a gate's jobs. Return whether there may be more."""
    count = timers.enqueue_all(db, lambda now: slots.first_waiting(db, gate, BATCH_ROWS))
    return count == BATCH_ROWS


class Unblocker:
    """Remembers which causes a worker process has tried, and which of those it can run."""

    def __init__(self, db: Database, worker_id: int, lane: Lane, queues: Queues) -> None:
        self._db = db
        self._worker_id = worker_id
        self._lane = lane
        self._queues = queues
        self._probes: dict[ClaimKey, int] = {}
        self._probe_at: dict[int, float] = {}
        self._runnable: set[int] = set()
        self._any_blocked = False
        self.look_at = 0.0
        #: Whether it has dealt with everything that was blocked when the process started.
        self.has_caught_up = False

    def note(self, finished: list[Outcome]) -> None:
        for outcome in finished if self._probes else [each for each in finished if each.error]:
            job = outcome.job
            gate = self._probes.pop((job.id, job.token), None)
            if gate and outcome.ending is Ending.PREPARED:
                self._runnable.add(gate)
                self.look_at = 0
            elif gate and outcome.ending is Ending.UNSTARTED:
                self._probe_at[gate] = 0
            elif outcome.ending is Ending.BLOCKED:
                gate = blocking.gate_for(job, outcome.error)
                self._runnable.discard(gate)
                self._probe_at[gate] = time.monotonic() + PROBE_INTERVAL

    def note_poll(self, any_blocked: bool) -> None:
        self._any_blocked = any_blocked
        if any_blocked and self.look_at == math.inf and self._lane is not Lane.ALONE:
            self.look_at = 0

    def look(self, room: int) -> list[Claim]:
        """Release what this process can run, and return any probe that it should make."""
        db, began = self._db, time.monotonic()
        if not self._any_blocked or self._lane is Lane.ALONE:
            self.look_at = began + LOOK_INTERVAL if self._probes else math.inf
            self.has_caught_up |= not self._probes
            return []
        gates = jobs.blocked_gates(db, hooks=self._lane is Lane.HOOKS)
        self._probe_at = {gate: self._probe_at.get(gate, 0) for gate in gates}
        # Release on every call, because old workers block these jobs again during a deploy.
        has_more = bool(sum(release(db, gate) for gate in self._runnable.intersection(gates)))
        due = [g for g in gates if self._probe_at[g] <= began and g not in self._runnable]
        claims = []
        if due and room > 0:  # One at a time, because an error in the next would lose this claim.
            if claim := claim_probe(db, due[0], self._worker_id, self._queues):
                self._probes[claim.key] = due[0]
                claims.append(claim)
            self._probe_at[due[0]] = began + (PROBE_INTERVAL if claim else UNCLAIMED_INTERVAL)
            has_more |= len(due) > 1
        now = time.monotonic()
        self.look_at = now if has_more else now + max(LOOK_INTERVAL, 10 * (now - began))
        self.has_caught_up |= not (has_more or due or self._probes)
        return claims
