"""A worker process's claims, from when the poller adds them until it collects their outcomes."""

import threading
import time
from collections import deque
from collections.abc import Callable

from queuety.jobs.context import Claim
from queuety.jobs.lifecycle import Ending, Outcome
from queuety.worker.functions.running import GoingOn
from queuety.worker.processes.ipc import Cells
from queuety.worker.processes.isolation import HandlerProcesses
from queuety.worker.running import main_thread
from queuety.worker.running.async_handlers import MAX_AWAITING, AsyncHandlers
from queuety.worker.running.connections import HandlerConnections
from queuety.worker.running.executor import Executor, WorkingDirectory
from queuety.worker.running.prefetch import Pace
from queuety.worker.running.sync_calls import SharedThreadExecutor
from queuety.worker.running.thread_count import STUCK_SECONDS, PoolSize
from queuety.worker.running.threads import Threads


class Pool:
    """Runs claims on threads. Code that takes a claim from `_waiting` must `_finish` it.

    A thread runs a handler itself, passes it to the event loop, or sends the claim to a handler
    process and waits.
    """

    def __init__(
        self, size: PoolSize, processes: HandlerProcesses, cells: Cells, wake: Callable[[], None]
    ) -> None:
        self._size = size
        self._processes = processes
        self._wake = wake
        self.cells = cells
        self.async_handlers = AsyncHandlers(self._finish_async)
        self._going_on = GoingOn()
        self._waiting: deque[Claim] = deque()
        #: When each unfinished claim started. It is None while the claim waits.
        self._unfinished: dict[Claim, float | None] = {}
        #: The started claims that take up no thread.
        self._awaiting: set[Claim] = set()
        self._finished: deque[Outcome] = deque()
        self._isolated_async = threading.Semaphore(size.max_isolated_async)
        self._sync_calls = SharedThreadExecutor.install_after_fork()
        self._directory = WorkingDirectory()
        self._threads = Threads(size.threads, self._waiting, self._work)
        self._need_main_thread = main_thread.needed_by = set[str]()
        self.pace = Pace()
        self._durations: list[float] = []

    # For the poller's thread

    @property
    def free_threads(self) -> int:
        """The threads that have no claim. It is negative while claims are prefetched."""
        return self._threads.limit - len(self._unfinished) + len(self._awaiting)

    @property
    def uncollected(self) -> int:
        return len(self._unfinished) + len(self._finished)

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def room(self) -> int:
        """Return how many more jobs may be claimed."""
        for_threads = self.free_threads + self.pace.prefetch
        for_loop = MAX_AWAITING + self._size.threads - len(self._awaiting) - len(self._waiting)
        return max(0, min(for_threads, for_loop, self.cells.free))

    def running_since(self, moment: float) -> list[Claim]:
        return [claim for claim, at in self._unfinished.copy().items() if at and at <= moment]

    def add(self, claims: list[Claim]) -> None:
        if not self._unfinished:
            self._directory.restore()
        self.cells.assign(claims)
        self._unfinished.update(dict.fromkeys(claims))
        self._waiting.extend(claims)
        self._threads.wake_one()

    def collect(self) -> list[Outcome]:
        durations, self._durations = self._durations, []
        if durations:
            threads = self._threads
            self.pace = self.pace.after(durations, threads.take_busy_seconds(), threads.limit)
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def give_back(self, stale_at: float) -> None:
        """Finish as UNSTARTED the waiting claims whose `start_by` is at or before `stale_at`."""
        try:
            while self._waiting[0].start_by <= stale_at:
                self._unstarted(self._waiting.popleft())
        except IndexError:
            pass  # The handler threads take from the same end.

    def move_past_stuck_work(self) -> None:
        """Let other jobs go on without what has kept a thread for too long."""
        stuck_since = time.monotonic() - STUCK_SECONDS
        for claim, outcome in self._going_on.take_stuck(stuck_since):
            if claim not in self._awaiting:
                self._threads.give_up_one()
            self._finish(claim, outcome)
        slow = set(self.running_since(stuck_since)) - self._awaiting.copy()
        stuck = [claim for claim in slow if self._size.isolates_all or claim.job.is_function]
        self._threads.limit = self._size.limit(len(stuck))
        self._sync_calls.move_past_stuck_call()
        self._threads.wake_one()

    # On a handler thread

    def _work(self) -> None:
        """Run claims until this thread is no longer needed, or has been given up."""
        connections, threads = HandlerConnections.for_this_thread(), self._threads
        executor = Executor(connections, self._sync_calls)
        while self._run_waiting(executor):
            # Waking the poller gives up the GIL, so it waits until the batch is done.
            if not threads.sleep(self._wake, connections.close):
                break
            connections.check_before_next_use()
        connections.close()

    def _run_waiting(self, executor: Executor) -> bool:
        """Run claims until none waits. Return False if this thread has been given up."""
        threads = self._threads
        while threads.awake <= threads.limit:
            try:
                claim = self._waiting.popleft()
            except IndexError:
                break
            if (began := time.monotonic()) >= claim.start_by:
                self._unstarted(claim)
                continue
            self._unfinished[claim] = began
            if not threads.is_waking and threads.awake < threads.limit:
                threads.wake_one()
            if not self._run(claim, executor):
                return False
            self._durations.append(time.monotonic() - began)
        return True

    def _run(self, claim: Claim, executor: Executor) -> bool:
        needs_process = claim.options.timeout or claim.job.handler in self._need_main_thread
        if (needs_process or self._size.isolates_all) and not claim.options.problem:
            return self._run_in_process(claim)
        if isinstance(result := executor.run(claim), Outcome):
            return self._finish_step(claim, result)
        self._awaiting.add(claim)
        self.async_handlers.start(claim, result)
        return True

    def _run_in_process(self, claim: Claim) -> bool:
        def on_async() -> None:
            # This thread goes on waiting for the handler, and a new one takes its place.
            if self._isolated_async.acquire(blocking=False):
                self._awaiting.add(claim)
                self._threads.give_up_one()
                self._wake()

        outcome = self._processes.run(claim, on_async)
        if was_given_up := claim in self._awaiting:
            self._isolated_async.release()
        self._finish(claim, outcome)
        if was_given_up:
            self._wake()
        return not was_given_up

    def _finish_async(self, claim: Claim, outcome: Outcome) -> None:
        self._finish_step(claim, outcome)
        self._wake()

    def _finish_step(self, claim: Claim, outcome: Outcome) -> bool:
        """Finish, after letting the step's durable function go on. False if that took too long."""
        if in_time := not claim.job.payload or self._going_on.run(claim, outcome):
            self._finish(claim, outcome)
        return in_time

    def _unstarted(self, claim: Claim) -> None:
        self.pace, self._durations = Pace(), []
        self._finish(claim, Outcome(claim.job, Ending.UNSTARTED))

    def _finish(self, claim: Claim, outcome: Outcome) -> None:
        outcome.state = claim.workflow_state
        self._awaiting.discard(claim)
        self._finished.append(outcome)
        del self._unfinished[claim]
