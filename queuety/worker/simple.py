"""`queuety_work --simple`: a worker in one process, for development and for systems with no fork.

Handlers run in the main thread, so a debugger has the terminal. The threads of a maintenance
process run beside them, so deadlines expire and schedules tick while a handler runs or is paused.
"""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from queuety.conf import settings
from queuety.db import Database
from queuety.db.workers import WorkerRecord
from queuety.engine import timers
from queuety.engine.claim import ready_jobs
from queuety.engine.outage import Outage
from queuety.statuses import Lane
from queuety.worker.config import WorkerConfig, queues_of
from queuety.worker.inline import InlineWorker
from queuety.worker.maintenance.heartbeats import BEATS_PER_TIMEOUT
from queuety.worker.maintenance.process import CLOSING_SECONDS
from queuety.worker.maintenance.tasks import UrgentTasks
from queuety.worker.processes import messages

#: How many of the first jobs to try, since another transaction may have locked some.
CANDIDATES = 10

logger = logging.getLogger("queuety.worker")


class SimpleWorker(InlineWorker):
    LANE = Lane.SHARED

    def __init__(self, db: Database, config: WorkerConfig) -> None:
        super().__init__(db, config.queues)
        self._is_done = False
        self._urgent = UrgentTasks(config, self._hear, [self._beat])

    def work(self) -> None:
        """Run jobs until a stop signal comes, a restart is asked for, or a drain is complete."""
        outage = Outage(self._db)
        with self.alive():
            logger.info(
                "Worker %s is ready. It is a simple worker, for development: it runs one job at a "
                "time, and hooks wait for that job. It cannot stop a sync handler at its timeout, "
                "and a handler that crashes ends it.",
                os.getpid(),
            )
            while not (self.stop_signal or self._is_done):
                try:
                    pause = 0 if self._run_next_job() else self._db.POLL_INTERVAL
                    outage.end()
                except Exception as error:
                    pause = outage.note_failure(error)
                time.sleep(pause)
        logger.info("Worker %s has stopped.", os.getpid())

    def _run_next_job(self) -> bool:
        if not self._urgent.has_unblocked:
            self.unblock()
            self._urgent.has_unblocked = True
        timers.run_all_due(self._db)
        lanes = {lane: queues_of(lane, self._queues) for lane in Lane}
        return any(self.claim_and_run([job]) for job in ready_jobs(self._db, lanes, CANDIDATES))

    @contextmanager
    def _maintained(self, me: WorkerRecord) -> Iterator[None]:
        self._keeps_time = False  # An alarm would interrupt a debugger.
        self._urgent.heartbeats.workers = [me]
        self._urgent.start()
        try:
            yield
        finally:
            self._urgent.close(CLOSING_SECONDS)

    def _beat(self, db: Database) -> float:
        self._urgent.heartbeats.beat(db)
        return settings().worker_timeout / BEATS_PER_TIMEOUT

    def _hear(self, message: object) -> None:
        if isinstance(message, messages.Heartbeat) and message.restarting and not self._is_done:
            logger.warning("A simple worker cannot restart itself, so it stops. Start it again.")
            self._is_done = True
        self._is_done |= message is messages.Notice.DRAINED
