"""A process's handler threads."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from queue import Empty, SimpleQueue

from queuety import clock
from queuety.jobs.context import Claim, ClaimKey
from queuety.jobs.outcomes import Ending, Outcome
from queuety.worker.attempt import attempt
from queuety.worker.connections import IDLE_SECONDS, HandlerConnections
from queuety.worker.event_loop import EventLoop
from queuety.worker.messages import Timer

#: Prefetch about this many seconds of work, which is well inside the life of a claim.
PREFETCH_SECONDS = 0.025
MOST_PREFETCHED = 1000
MOST_AWAITING = 500
#: In a pool that may grow, a handler that runs this long gives its place to a new thread.
STUCK_SECONDS = 1.0
#: How long an async handler has to obey its cancellation before it is treated as a sync one.
CANCELLATION_SECONDS = 2.0


class Pool:
    """Claims go in and outcomes come out. Whoever takes a claim out of `_running` reports on it."""

    def __init__(
        self,
        threads: int,
        most_threads: int,
        ring: Callable[[], None],
        set_timer: Callable[[Timer], None],
    ) -> None:
        self._size = threads
        self._most_threads = most_threads
        self._ring = ring
        self._set_timer = set_timer
        self._waiting: deque[Claim] = deque()
        self._running: dict[Claim, float] = {}
        self._awaiting: set[Claim] = set()
        self._loop = EventLoop()
        self._finished: deque[Outcome] = deque()
        self._durations: deque[float] = deque()
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._now = clock.Coarse().now
        self._threads = 0
        self.uncollected = 0
        self._handler_seconds = 2 * PREFETCH_SECONDS

    # For the thread that takes turns

    @property
    def prefetch(self) -> int:
        return min(MOST_PREFETCHED, int(PREFETCH_SECONDS / self._handler_seconds))

    @property
    def free_threads(self) -> int:
        """Negative while claims are prefetched."""
        return self._capacity() - self.uncollected + len(self._finished) + len(self._awaiting)

    def room(self) -> int:
        most = MOST_AWAITING if self._loop.is_started else MOST_PREFETCHED
        for_async = most + self._size - len(self._awaiting) - len(self._waiting)
        return max(0, min(self.free_threads + self.prefetch, for_async))

    def _capacity(self) -> int:
        if self._most_threads == self._size:
            return self._size
        stuck = len(self.running_since(time.monotonic() - STUCK_SECONDS))
        return min(self._size + stuck, self._most_threads)

    def running_since(self, moment: float) -> list[Claim]:
        return [claim for claim, began in self._running.copy().items() if began <= moment]

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def has_running(self) -> bool:
        return bool(self._running)

    @property
    def is_empty(self) -> bool:
        return not self.uncollected

    def add(self, claims: list[Claim]) -> None:
        self._waiting.extend(claims)
        self.uncollected += len(claims)
        wanted = min(self._capacity(), self.uncollected)
        while self._threads < wanted:
            self._threads += 1
            name = f"queuety-handler-{self._threads}"
            threading.Thread(target=self._work, name=name, daemon=True).start()
        for _ in range(min(len(claims), self._threads - self._wake_ups.qsize())):
            self._wake_ups.put(None)

    def collect(self) -> list[Outcome]:
        if count := len(self._durations):
            mean = sum(self._durations.popleft() for _ in range(count)) / count
            # Quick to shrink the prefetch, and slower to grow it.
            self._handler_seconds = max(mean, self._handler_seconds / 4, 1e-6)
        outcomes = [self._finished.popleft() for _ in range(len(self._finished))]
        self.uncollected -= len(outcomes)
        return outcomes

    def give_back(self, stale_at: float) -> None:
        """Turn the claims that have not started, and must not after this time, into outcomes."""
        try:
            while self._waiting[0].start_by <= stale_at:
                self._unstarted(self._waiting.popleft())
        except IndexError:
            pass  # The handler threads take from the same end.

    def abandon(self, key: ClaimKey) -> bool:
        """Fail a handler that has timed out. Returns whether it was still running."""
        for claim in self._running.copy():
            if claim.key == key and self._running.pop(claim, 0):
                claim.unwanted = True
                if revoke := claim.revoke:
                    revoke()
                self._finished.append(Outcome.of_timeout(claim.job, Ending.OVERRAN))
                return True
        return False

    def _unstarted(self, claim: Claim) -> None:
        self._durations.clear()
        self._handler_seconds = 2 * PREFETCH_SECONDS
        self._finished.append(Outcome(claim.job, Ending.UNSTARTED))

    # On a handler thread

    def _work(self) -> None:
        connections = HandlerConnections()
        while True:
            try:
                self._wake_ups.get(timeout=IDLE_SECONDS)
            except Empty:
                connections.close()
                self._wake_ups.get()
            connections.distrust()
            while claim := self._next():
                self._run(claim, connections)
            # Only now: ringing gives up the GIL, and would cut a batch of quick jobs short.
            self._ring()

    def _next(self) -> Claim | None:
        while True:
            try:
                claim = self._waiting.popleft()
            except IndexError:
                return None
            if (now := time.monotonic()) < claim.start_by:
                self._running[claim] = now
                return claim
            self._unstarted(claim)

    def _run(self, claim: Claim, connections: HandlerConnections) -> None:
        began = time.monotonic()
        if timeout := claim.options.timeout:
            self._set_timer(Timer(claim.key, began + timeout))
        result = Context().run(attempt, claim, self._now)
        if isinstance(result, Outcome):
            self._finish(claim, connections.tidy(result, return_to_pools=True))
        else:
            if timeout:
                at = began + timeout + CANCELLATION_SECONDS
                self._set_timer(Timer(claim.key, at))
            self._awaiting.add(claim)
            done = partial(self._finish_awaiting, claim)
            self._loop.start(result, done, own_thread=claim.job.is_hook)
        self._durations.append(time.monotonic() - began)

    def _finish(self, claim: Claim, outcome: Outcome) -> None:
        if self._running.pop(claim, 0):
            self._finished.append(outcome)
        if claim.options.timeout:
            self._set_timer(Timer(claim.key, None))

    def _finish_awaiting(self, claim: Claim, outcome: Outcome) -> None:
        self._awaiting.discard(claim)
        self._finish(claim, outcome)
        self._ring()
