"""Running jobs in the calling thread, on its connection: `--once` and `check_deadlines()`.

Both work inside a test's transaction and on a frozen clock. From the command line, a handler that
has a timeout gets a process instead, because only a process can be stopped for certain.
"""

import asyncio
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context, ContextVar

from asgiref.sync import async_to_sync, sync_to_async
from django.db import Error

from queuety.conf import settings
from queuety.db import Database, database, forks, jobs, workers
from queuety.db.queues import Queues
from queuety.db.records import JobRecord
from queuety.db.workers import WorkerRecord
from queuety.engine import recovery, unblocking
from queuety.engine.claim import claim_by_id, claim_probe
from queuety.engine.metrics import Statistics
from queuety.engine.recovery import RECONNECTION_SECONDS, ProcessExit
from queuety.exceptions import InvalidContext
from queuety.jobs.context import Claim
from queuety.jobs.lifecycle import NEVER_CALLED, Ending, Outcome
from queuety.statuses import Lane
from queuety.worker.config import WorkerConfig
from queuety.worker.functions import running
from queuety.worker.maintenance.heartbeat_process import heartbeats
from queuety.worker.processes.child_process import ChildProcess
from queuety.worker.processes.forking import MAY_FORK_AFTER_CONNECTING
from queuety.worker.processes.handler_process import start_handler_process
from queuety.worker.processes.ipc import Link
from queuety.worker.processes.isolation import Exit, HandlerProcesses
from queuety.worker.processes.stop_signals import on_stop_signals
from queuety.worker.running import event_loop
from queuety.worker.running.attempt import Unfinished
from queuety.worker.running.connections import HandlerConnections, failed_if_left_open
from queuety.worker.running.executor import Executor, WorkingDirectory
from queuety.worker.running.reporting import Progress
from queuety.worker.running.sync_calls import SharedThreadExecutor
from queuety.worker.running.timeouts import Interrupted, alarm
from queuety.worker.running.watching import MAX_CLAIM_AGE, WATCH_INTERVAL, refresh_claims

#: True while one of queuety's commands runs from the command line, and not from a program.
is_own_process = ContextVar("queuety_is_own_process", default=False)


def database_outside_transactions(caller: str) -> Database:
    db = database()
    if db.in_callers_transaction:
        raise InvalidContext(
            f"{caller} cannot run inside a transaction: it must commit before it calls handlers."
        )
    db.avoids_scans = not db.in_transaction
    return db


def recover_dead_workers(db: Database) -> None:
    if workers.silent(db):
        if not db.in_transaction:
            time.sleep(min(RECONNECTION_SECONDS, settings().worker_timeout))
        recovery.give_up_on_silent_workers(db)
    recovery.free_orphaned_jobs(db)


class InlineWorker:
    """Runs jobs in this thread. One stop signal ends the batch, and a second interrupts the job."""

    LANE: Lane | None = None

    def __init__(self, db: Database, queues: Queues = ()) -> None:
        self._queues = queues
        self.id = workers.new_id()
        self.stop_signal: int | None = None
        self._db = db
        self._sync_calls: SharedThreadExecutor | None = None
        self._processes: HandlerProcesses | None = None
        self._children: list[ChildProcess] = []
        self._directory: WorkingDirectory | None = None
        self._progress = Progress()
        self._statistics = Statistics()
        self._running: Claim | None = None
        self._keeps_time = False  # Timeouts are off in a test, which may be at a breakpoint.

    @contextmanager
    def alive(self) -> Iterator[None]:
        """Register this worker, with a heartbeat, so that others leave its claims alone."""
        db, me = self._db, WorkerRecord(self.id, os.getpid(), self.LANE, self._queues)
        self._keeps_time = not db.in_transaction
        with on_stop_signals(self._stop), ExitStack() as stack:
            recovery.heartbeat(db, [me])
            stack.callback(self._give_back_the_rest)
            if not (db.in_transaction or db.is_private):
                self._sync_calls = SharedThreadExecutor.install()
                if is_own_process.get():
                    forks.make_paths_absolute()
                    self._directory = WorkingDirectory()
                stack.enter_context(self._maintained(me))
            yield

    @contextmanager
    def _maintained(self, me: WorkerRecord) -> Iterator[None]:
        """Keep the heartbeat going, and provide processes for handlers that have a timeout."""
        if is_own_process.get() and MAY_FORK_AFTER_CONNECTING:
            self._processes = HandlerProcesses(self._start_handler_process)
        with heartbeats(me):
            try:
                yield
            finally:
                self._end_handler_processes()

    def _give_back_the_rest(self) -> None:
        with suppress(Error):
            self._statistics.save(self._db)
            if recovery.free(self._db, ProcessExit(self.id, Ending.UNSTARTED, "")):
                workers.remove(self._db, [self.id])

    def _start_handler_process(self, jobs: Link) -> Exit:
        child = start_handler_process(WorkerConfig(once=True, grace=math.inf), jobs)
        self._children.append(child)

        def exit(is_expected: bool) -> ProcessExit | None:
            if process_exit := child.wait(self.id, WATCH_INTERVAL if is_expected else 0):
                self._children.remove(child)
            return process_exit

        return exit

    def _end_handler_processes(self) -> None:
        while self._children:
            child = self._children.pop()
            child.stop(time.monotonic())
            child.wait()

    def _stop(self, number: int) -> None:
        again, self.stop_signal = self.stop_signal, number
        if self._running:
            self._running.stopping = True
            if again:
                raise Interrupted
        elif again:
            raise KeyboardInterrupt

    def pass_on_stop_signal(self) -> None:
        if self.stop_signal:
            signal.raise_signal(self.stop_signal)

    def claim_and_run(self, candidates: list[JobRecord]) -> int:
        """Claim and run jobs one at a time, so that others can take the rest. Return the count."""
        count = 0
        for job in candidates:
            while not self.stop_signal and (claim := claim_by_id(self._db, job, self.id)):
                claim.start_by = time.monotonic() + MAX_CLAIM_AGE
                if (ending := self.run(claim).ending) is not Ending.PREPARED:
                    count += ending not in NEVER_CALLED
                    break
        self._statistics.save(self._db)
        return count

    def unblock(self) -> None:
        """Offer the blocked jobs that this code can run."""
        db = self._db
        for gate in jobs.blocked_gates(db):
            probe = claim_probe(db, gate, self.id, self._queues)
            if probe and self.run(probe).ending is Ending.PREPARED:
                while unblocking.release(db, gate):
                    pass

    def run(self, claim: Claim) -> Outcome:
        claim.refresh = self._refresh
        try:
            self._running = claim
            if self._processes and claim.options.timeout and not claim.options.problem:
                outcome = self._processes.run(claim)
            else:
                outcome = self._run_here(claim)
            if claim.job.payload and running.can_go_on(outcome):
                outcome.request = running.go_on(outcome)
        except Interrupted:
            self._running = None
            self._end_handler_processes()
            outcome = ProcessExit.stopped(self.id).outcome_of(claim.job)
        finally:
            self._running = None
        self._progress.note([outcome])
        self._statistics.note([outcome])
        if claim.progress:
            self._refresh(claim)
        if not outcome.recorded:
            recovery.record_through_outages(self._db, outcome, lambda: self.stop_signal)
        return outcome

    def _run_here(self, claim: Claim) -> Outcome:
        with HandlerConnections.borrowed() as connections:
            try:
                with alarm(claim.options.timeout if self._keeps_time else None):
                    result = Executor(connections, self._sync_calls).run(claim)
                if isinstance(result, Outcome):
                    return result
                # Its sync calls come back to this thread, and so to the caller's connections.
                with event_loop.shared.for_async_to_sync():
                    outcome = Context().run(async_to_sync(self._await), claim, result)
                return failed_if_left_open(outcome, connections.clean_up())
            except Interrupted:
                connections.clean_up()
                raise
            finally:
                if self._directory:
                    self._directory.restore()

    async def _await(self, claim: Claim, unfinished: Unfinished) -> Outcome:
        async def watch() -> None:
            while True:
                await asyncio.sleep(WATCH_INTERVAL)
                await sync_to_async(self._refresh)(claim)

        claim.refresh = None  # An event loop may not query.
        claim.start_by = math.inf  # This loop runs nothing else.
        watcher = asyncio.create_task(watch())
        try:
            return await unfinished
        finally:
            watcher.cancel()

    def _refresh(self, claim: Claim) -> None:
        with suppress(Error):
            refresh_claims(database(), [claim])
