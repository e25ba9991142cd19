"""Running jobs in the calling thread, on its connection: `--once` and `check_deadlines()`.

Both work inside a test's transaction and on a frozen clock.
"""

import asyncio
import math
import os
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from contextvars import Context
from functools import partial

from asgiref.sync import async_to_sync, sync_to_async
from django.db import Error

from queuety import clock
from queuety.conf import settings
from queuety.db import Database, database, jobs, workers
from queuety.db.base import Lock
from queuety.db.queues import Queues
from queuety.db.records import JobRecord
from queuety.db.tables import JOBS
from queuety.db.workers import WorkerRecord
from queuety.exceptions import InvalidContext
from queuety.jobs.context import Claim
from queuety.jobs.outcomes import Ending, Outcome
from queuety.jobs.statistics import Statistics
from queuety.statuses import Lane
from queuety.worker import recovery
from queuety.worker.alarm import alarm
from queuety.worker.attempt import Interrupted, Unfinished, attempt
from queuety.worker.claiming import Claimant
from queuety.worker.connections import HandlerConnections
from queuety.worker.logs import Progress
from queuety.worker.outage import Outage
from queuety.worker.pacemaker import pacemaker
from queuety.worker.recovery import RECONNECTION_SECONDS, Departure
from queuety.worker.stop_signals import on_stop_signals
from queuety.worker.watching import CLAIM_LIFE, WATCH_INTERVAL, refresh_claims
from queuety.workflows.settling import record


def database_outside_transactions(caller: str) -> Database:
    db = database()
    if db.in_callers_transaction:
        raise InvalidContext(
            f"{caller} cannot run inside a transaction: it must commit before it calls handlers."
        )
    return db


def recover_dead_workers(db: Database) -> None:
    if workers.silent(db):
        if not db.in_transaction:
            time.sleep(min(RECONNECTION_SECONDS, settings().worker_timeout))
        recovery.give_up_on_silent_workers(db)
    recovery.free_orphaned_jobs(db)


class InlineWorker:
    """After a stop signal it starts nothing more. A second one interrupts the handler."""

    def __init__(self, db: Database, queues: Queues = ()) -> None:
        self._queues = queues
        self.id = workers.new_id()
        self.stop_signal: int | None = None
        self._db = db
        self._connections = HandlerConnections()
        self._progress = Progress()
        self._statistics = Statistics()
        self._running: Claim | None = None
        self._keeps_time = False  # Not in a test, which may stand at a breakpoint.

    @contextmanager
    def alive(self) -> Iterator[None]:
        """Be registered, with a heartbeat, so that others leave this worker's claims alone."""
        db, me = self._db, WorkerRecord(self.id, os.getpid(), None, self._queues)
        self._keeps_time = not db.in_transaction
        with on_stop_signals(self._stop):
            workers.beat(db, [me])
            try:
                with nullcontext() if db.in_transaction or db.is_private else pacemaker(db, me):
                    yield
            finally:
                with suppress(Error):
                    self._statistics.save(self._db)
                    if recovery.free(db, Departure(self.id, Ending.UNSTARTED, "")):
                        workers.remove(db, [self.id])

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
        """One claim at a time, so that others can take the rest. Returns how many it ran."""
        db = self._db

        def take(seen: JobRecord) -> list[Claim]:
            found = db.get(JOBS, [seen.id], Lock.SKIP)
            ready = [job for job in found if job.ready and job.queue == seen.queue]
            return Claimant(self.id, clock.now()).take(db, ready)

        count = 0
        for job in candidates:
            while not self.stop_signal and (claims := db.transact(partial(take, job))):
                claims[0].start_by = time.monotonic() + CLAIM_LIFE
                if self.run(claims[0]).ending is not Ending.PREPARED:
                    count += 1
                    break
        self._statistics.save(self._db)
        return count

    def run(self, claim: Claim) -> Outcome:
        claim.refresh = self._refresh
        with self._connections.sparing_test_transactions():
            self._running = claim
            try:
                outcome = Context().run(self._attempt, claim)
            except Interrupted:
                outcome = Departure.stopped(self.id).outcome_of(claim.job)
            finally:
                self._running = None
            outcome = self._connections.tidy(outcome)
        self._progress.note([outcome], time.monotonic())
        self._statistics.note([outcome])
        if claim.progress:
            self._refresh(claim)
        if not outcome.recorded:
            self._record(outcome)
        return outcome

    def _attempt(self, claim: Claim) -> Outcome:
        with alarm(claim.options.timeout if self._keeps_time else None):
            result = attempt(claim, clock.now)
        return result if isinstance(result, Outcome) else async_to_sync(self._await)(claim, result)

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

    def _record(self, outcome: Outcome) -> None:
        """The result is kept through an outage, so that the handler need not run again."""
        db, outage = self._db, Outage(self._db)
        while True:
            try:
                record(db, [outcome], Lock.WAIT)
            except Error as error:
                if db.in_transaction or self.stop_signal:
                    raise
                time.sleep(outage.endure(error))
            else:
                return outage.end()


def ready_jobs(db: Database, lanes: Mapping[Lane, Queues], count: int) -> list[JobRecord]:
    """The first that are ready now, hooks before steps. Takes no lock."""
    found = [
        job
        for lane, queues in lanes.items()
        for queue in jobs.survey(db, lane, queues).heads
        for job in jobs.next_ready(db, lane, queue, count, Lock.NONE)
    ]
    found.sort(key=lambda job: (not job.is_hook, -job.priority, job.run_at, job.id))
    return found[:count]
