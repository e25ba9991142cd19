"""The claims that wait in a process for a place at their gate, and how many to ask for.

`engine/claiming_admission.py` says why a process claims them, and why the limit still holds.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from queuety.jobs.context import Claim, Place
from queuety.jobs.lifecycle import Outcome
from queuety.jobs.limits import gates

#: Ask for about this many seconds of work at a gate, which is well inside the life of a claim.
WORK_SECONDS = 0.025
#: Jobs that take longer than this on average gain little, and are better spread over processes.
QUICK_SECONDS = 0.0025
#: One job that takes this long ends a streak, because followers could get stuck behind the next.
SLOW_SECONDS = 0.015
MIN_STREAK = 6
MAX_GATES = 1000


@dataclass(slots=True)
class _Streak:
    """The jobs of one gate that have run here since the last that was slow."""

    count: int = 0
    #: A moving average of their durations.
    seconds: float = 0.0


class Streaks:
    """Learns from outcomes which gates have quick jobs. Only the poller's thread uses it."""

    def __init__(self) -> None:
        self._by_limits: dict[str, _Streak] = {}

    def note(self, outcomes: Iterable[Outcome]) -> None:
        streaks = self._by_limits
        if len(streaks) > MAX_GATES:
            streaks.clear()
        for outcome in outcomes:
            limits, began, ended = outcome.job.limits or "", outcome.started_at, outcome.finished_at
            if began and ended and (seconds := (ended - began).total_seconds()) < SLOW_SECONDS:
                streak = streaks.setdefault(limits, _Streak())
                streak.count += 1
                streak.seconds += (seconds - streak.seconds) / min(streak.count, 32)
            else:
                streaks.pop(limits, None)

    def followers_wanted(self) -> dict[int, int]:
        """Return a count for each gate. It grows with the streak, so that few are given back."""
        return {
            gate.id: min(2 * streak.count, int(WORK_SECONDS / max(streak.seconds, 1e-6)))
            for limits, streak in self._by_limits.items()
            if streak.count >= MIN_STREAK and streak.seconds < QUICK_SECONDS
            for gate in gates(limits)
        }


def _group(claim: Claim) -> object:
    """Return what the claims that share places have in common: their gate and their admission.

    A place must not pass to a later admission's follower. An atomic job frees its slot before the
    pool hears of its end, so that admission may have given the same slot to another job.
    """
    return claim.job.limits, claim.job.token


class Followers:
    """The followers of each gate, in order. The poller adds them, and any thread may take one."""

    def __init__(self) -> None:
        self._groups: dict[object, deque[Claim]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            return sum(map(len, self._groups.values()))

    def keep(self, claims: list[Claim]) -> list[Claim]:
        """Keep the followers among new claims, and return the others."""
        if not (followers := [claim for claim in claims if claim.place is Place.AWAITED]):
            return claims
        others = [claim for claim in claims if claim.place is not Place.AWAITED]
        with self._lock:
            for claim in followers:
                self._groups.setdefault(_group(claim), deque()).append(claim)
        return others

    def pass_place(self, holder: Claim, fits: Callable[[Claim], bool] = bool) -> Claim | None:
        """Give a claim's place to the next follower, which must not start until that claim ends."""
        with self._lock:
            if not (waiting := self._groups.get(_group(holder))) or not fits(waiting[0]):
                return None
            holder.place, waiting[0].place = None, Place.HELD
            return waiting.popleft()

    def take_behind(self, holder: Claim) -> Iterable[Claim]:
        """Remove all the followers that could be given a claim's place."""
        with self._lock:
            return self._groups.pop(_group(holder), ())

    def take_stale(self, stale_at: float) -> list[Claim]:
        """Remove the followers whose `start_by` is at or before `stale_at`."""
        stale = []
        with self._lock:
            for waiting in self._groups.values():
                while waiting and waiting[0].start_by <= stale_at:
                    stale.append(waiting.popleft())
            self._groups = {group: each for group, each in self._groups.items() if each}
        return stale
