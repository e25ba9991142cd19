"""A handler process, which runs one handler at a time and can be killed without harm to others.

It runs handlers that have a timeout, hooks, and jobs that are suspected of crashing their process.
It claims nothing: a worker process sends it claims, and records the outcomes that it sends back.
"""

import math
import signal
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import fields
from operator import attrgetter

from queuety import clock
from queuety.conf import settings
from queuety.db import database, dedicated_database
from queuety.engine import recovery
from queuety.jobs.context import Claim
from queuety.jobs.lifecycle import Outcome
from queuety.jobs.options import read_options
from queuety.worker.config import WorkerConfig
from queuety.worker.processes import forking, messages
from queuety.worker.processes.child_process import ChildProcess
from queuety.worker.processes.ipc import Link, Phase, SharedStatus
from queuety.worker.processes.stop_signals import on_stop_signals
from queuety.worker.running import event_loop, open_connections
from queuety.worker.running.attempt import Unfinished
from queuety.worker.running.connections import IDLE_SECONDS, HandlerConnections
from queuety.worker.running.executor import Executor, WorkingDirectory
from queuety.worker.running.sync_calls import SharedThreadExecutor
from queuety.worker.running.timeouts import ProcessTimeout
from queuety.worker.running.watching import refresh_claims

WATCH_INTERVAL = 0.1

_outcome_fields = attrgetter(*[field.name for field in fields(Outcome)][1:])


def start_handler_process(config: WorkerConfig, jobs: Link) -> ChildProcess:
    """Fork a handler process that takes its claims from `jobs`."""
    return ChildProcess(
        "queuety-handler",
        lambda parent, status: HandlerProcess(config, jobs, parent, status).run(),
        given=jobs,
    )


class HandlerProcess:
    """The main thread runs handlers. A second thread enforces timeouts and relays messages."""

    def __init__(
        self, config: WorkerConfig, jobs: Link, parent: Link, status: SharedStatus
    ) -> None:
        self._config = config
        self._jobs = jobs
        self._parent = parent
        self._status = status
        #: Held by whichever thread reads `_jobs` or replaces `_claim` while a handler runs.
        self._lock = threading.Lock()
        self._claim: Claim | None = None
        self._timeout = ProcessTimeout(status)
        self._stop_by = math.inf
        self._is_last = False

    def run(self) -> None:
        forking.adopt_orphans()
        if self._config.once:  # No maintenance process would kill it.
            forking.die_with_parent()
        open_connections.set_up_process(pools=False)
        sync_calls = SharedThreadExecutor.install_after_fork()
        executor = Executor(HandlerConnections.for_this_thread(), sync_calls)
        directory = WorkingDirectory()
        with on_stop_signals(lambda number: self._stop(time.monotonic() + self._config.grace)):
            forking.start_thread("queuety-watch", self._watch)
            while not self._is_last and (claim := self._next_claim(executor.connections)):
                self._report(claim, self._attempt(executor, claim))
                signal.setitimer(signal.ITIMER_REAL, 0)  # The handler may have left an alarm set.
                directory.restore()
            executor.connections.close()
            self._status.phase = Phase.EXITING
            self._jobs.close()
            self._parent.send(messages.Notice.LEAVING)
            forking.exit_process()

    def _next_claim(self, own: HandlerConnections) -> Claim | None:
        waiting_since, claim = time.monotonic(), None
        while not (claim or self._jobs.has_ended):
            for message in self._jobs.receive(IDLE_SECONDS):
                if isinstance(message, messages.Run):
                    own.check_before_next_use()
                    job, state, deadline_at, start_by, is_probe, clock.offset = message
                    options = read_options(job.options)
                    claim = Claim(job, options, state, deadline_at, start_by, is_probe=is_probe)
                elif claim:  # What came before the claim was meant for an earlier job.
                    _note_change(claim, message)
            if time.monotonic() >= waiting_since + IDLE_SECONDS:
                own.close()
        return claim

    def _attempt(self, executor: Executor, claim: Claim) -> Outcome:
        self._status.track(claim)
        self._status.phase = Phase.BUSY
        self._timeout.start(claim)
        claim.stopping = self._stop_by < math.inf
        self._claim = claim
        result = executor.run(claim)
        return result if isinstance(result, Outcome) else self._await(claim, result)

    def _await(self, claim: Claim, unfinished: Unfinished) -> Outcome:
        outcome = Future[Outcome]()

        async def finish() -> None:
            outcome.set_result(await unfinished)

        claim.start_by = math.inf  # The loop runs no other handler.
        self._jobs.send(messages.Notice.AWAITING)
        event_loop.shared.start(finish())
        return outcome.result()

    def _report(self, claim: Claim, outcome: Outcome) -> None:
        with self._lock:
            if not claim.timed_out:
                self._claim = None
                self._timeout.cancel()
            self._send_progress(claim)
        if claim.timed_out:
            # The worker process waits for this process to be gone before it records the outcome.
            outcome.timed_out = True
            self._jobs.send(messages.Ended(_outcome_fields(outcome), is_last=True))
            self._timeout.has_unwound.set()
            threading.Event().wait()
        # A later handler's timeout must not kill a program that this one has left running.
        most = self._config.max_memory
        self._is_last = forking.has_programs() or bool(most and forking.megabytes() > most)
        self._status.phase = Phase.IDLE
        if not self._jobs.send(messages.Ended(_outcome_fields(outcome), self._is_last)):
            # The worker process has died.
            self._is_last, self._status.phase = True, Phase.BUSY
            if not outcome.recorded:
                recovery.record_through_outages(dedicated_database(), outcome)

    def _stop(self, by: float) -> None:
        self._stop_by = min(self._stop_by, by)
        self._jobs.stop_receiving()
        if claim := self._claim:
            claim.stopping = True

    # On the second thread

    def _watch(self) -> None:
        while True:
            self._receive_from_parent(min(WATCH_INTERVAL, self._timeout.seconds_left))
            with self._lock:
                if not (claim := self._claim):
                    continue
                if self._timeout.has_passed(claim) or time.monotonic() >= self._stop_by:
                    break
                self._exchange(claim)
            if self._jobs.has_ended and not claim.stopping:
                with suppress(Exception):  # No worker process is left to do this.
                    refresh_claims(database(), [claim])
        self._parent.send(messages.Notice.LEAVING)
        if claim.timed_out:
            self._timeout.interrupt()
        forking.exit_process(stops_handlers=True)

    def _receive_from_parent(self, seconds: float) -> None:
        if self._parent.has_ended:
            time.sleep(max(0, seconds))
            # With no heartbeats, it must be gone before other workers take its job.
            self._stop(time.monotonic() + min(self._config.grace, settings().worker_timeout / 2))
        for message in self._parent.receive(max(0, seconds)):
            if isinstance(message, messages.Stop):
                self._stop(message.by)

    def _exchange(self, claim: Claim) -> None:
        for message in self._jobs.receive():
            _note_change(claim, message)
        if not self._jobs.has_ended:
            self._send_progress(claim)

    def _send_progress(self, claim: Claim) -> None:
        report, claim.progress = claim.progress, None
        if report:
            done, total, message = report
            self._jobs.send(messages.ProgressMade((done, total, str(message))))


def _note_change(claim: Claim, message: object) -> None:
    if isinstance(message, messages.ClaimChanged):
        claim.unwanted, claim.deadline_at = message.unwanted, message.deadline_at
        claim.stopping |= message.stopping
