"""How many jobs a process claims beyond those that it has threads for. No I/O.

Quick jobs then share a transaction. Slow jobs are not prefetched, so other workers can take them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

#: Prefetch about this many seconds of work, which is well inside the life of a claim.
PREFETCH_SECONDS = 0.025
#: A prefetched job may wait for a whole handler, so behind slower ones its claim would run out.
QUICK_SECONDS = 0.05
#: A job that is dispatched meanwhile waits for the cycle that records and replaces these.
MAX_PREFETCHED = 300
#: An estimate rises at once, and falls by at most this factor, so the prefetch grows slowly.
MAX_FALL = 4


@dataclass(frozen=True, slots=True)
class Pace:
    """What recent handlers have taken. The default prefetches nothing."""

    handler_seconds: float = 2 * QUICK_SECONDS
    #: The pool's time for each job, which is less than a handler's when several overlap.
    seconds_per_job: float = 2 * PREFETCH_SECONDS

    @property
    def prefetch(self) -> int:
        if self.handler_seconds > QUICK_SECONDS:
            return 0
        return min(MAX_PREFETCHED, int(PREFETCH_SECONDS / self.seconds_per_job))

    def after(self, durations: Sequence[float], busy_seconds: float, threads: int) -> "Pace":
        """Return the pace after some handlers, for which the pool was busy this long in all."""
        mean = max(sum(durations) / len(durations), 1e-6)
        with_full_overlap, measured = mean / threads, busy_seconds / len(durations)
        per_job = min(max(measured, with_full_overlap), mean)
        return Pace(
            max(mean, self.handler_seconds / MAX_FALL),
            max(per_job, self.seconds_per_job / MAX_FALL),
        )
