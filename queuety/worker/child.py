"""A child process: runs handlers until its supervisor stops it, or it retires."""

import logging
import math
import os
import resource
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from queuety.conf import settings
from queuety.db import dedicated_database, workers
from queuety.statuses import Lane
from queuety.worker import messages, recovery, systemd
from queuety.worker.doorbell import Doorbell
from queuety.worker.engine import Engine
from queuety.worker.garbage import Collector
from queuety.worker.logs import speak_up
from queuety.worker.outage import Outage
from queuety.worker.plan import Plan, Project, queues_of
from queuety.worker.pool import Pool

HOOK_THREADS = 4
MOST_HOOK_THREADS = 64
#: For the lanes whose work the supervisor tells of.
SUPERVISED_POLL_INTERVAL = 1.0
#: A process for suspect jobs leaves after this long without one.
ALONE_IDLE_SECONDS = 3.0
TICK = 1.0

logger = logging.getLogger("queuety.worker")


def main(project: Project, plan: Plan, lane: Lane, worker_id: int, link: Connection) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)  # It holds nothing yet, and leaves no traceback.
    systemd.hide()
    project.set_up()
    speak_up(plan.verbosity)
    Child(plan, lane, worker_id, link).run()


class Child:
    def __init__(self, plan: Plan, lane: Lane, worker_id: int, link: Connection) -> None:
        self._plan = plan
        self._lane = lane
        self._worker_id = worker_id
        self._link = link
        self._link_lock = threading.Lock()
        self._bell = Doorbell()
        self._db = dedicated_database()
        threads, most_threads = {
            Lane.SHARED: (plan.threads, plan.threads),
            Lane.HOOKS: (HOOK_THREADS, MOST_HOOK_THREADS),
            Lane.ALONE: (1, 1),
        }[lane]
        self._pool = Pool(threads, most_threads, self._bell.ring, self._tell)
        self._engine = Engine(self._db, self._pool, worker_id, lane, queues_of(lane, plan.queues))
        self._lease_until = 0.0
        self._stop_by = math.inf
        self._retiring = False
        self._announced_stop_by: float | None = None
        self._orphaned = False
        self._abandoned_handler = False
        self._notices: int | None = None
        self._listening_on: object = None
        self._rounds = 0
        self._garbage = Collector()
        self._busy_at = time.monotonic()

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._stop(time.monotonic() + self._plan.grace))
        threading.Thread(target=self._mind_the_link, name="queuety-link", daemon=True).start()
        self._tell(messages.Ready())
        try:
            with self._garbage:
                self._work_until_stopped()
        except BaseException:
            logger.exception("A worker process has failed.")
            os._exit(1)
        self._leave()

    def _work_until_stopped(self) -> None:
        outage = Outage(self._db)
        while True:
            self._rounds += 1
            out_of_time = time.monotonic() >= self._stop_by
            if self._retiring:
                self._wind_down()
            try:
                self._listen()
                wake_at = self._engine.work(self._most_claims())
                if self._engine.has_news and self._most_claims():
                    wake_at = 0
                outage.end()
            except Exception as error:
                wake_at = time.monotonic() + outage.endure(error)
            self._garbage.collect_if_due()
            self._retire_if_spent()
            if out_of_time or (self._retiring and self._engine.is_idle):
                return
            self._sleep(min(wake_at, self._stop_by))

    def _most_claims(self) -> float:
        if self._retiring or time.monotonic() > self._lease_until:
            return 0
        if self._lane is Lane.ALONE:
            return int(self._engine.is_idle)
        if self._plan.max_jobs and self._lane is Lane.SHARED:
            return max(0, self._plan.max_jobs - self._engine.jobs_run - self._pool.uncollected)
        return math.inf

    def _listen(self) -> None:
        """Subscribe each new connection. Only the shared lane is woken by the database."""
        if self._lane is not Lane.SHARED:
            self._engine.poll_interval = SUPERVISED_POLL_INTERVAL
        elif self._listening_on is None or self._listening_on is not self._db.connection.connection:
            self._db.connection.ensure_connection()
            self._notices = self._db.listen(self._engine.look)
            self._listening_on = self._db.connection.connection
            notified = self._notices is not None
            self._engine.poll_interval = (
                self._db.NOTIFIED_POLL_INTERVAL if notified else self._db.POLL_INTERVAL
            )
            self._engine.look()

    def _sleep(self, until: float) -> None:
        waiting_on = select.poll()
        waiting_on.register(self._bell, select.POLLIN)
        if self._notices is not None and self._listening_on is self._db.connection.connection:
            waiting_on.register(self._notices, select.POLLIN)
        for descriptor, _ in waiting_on.poll(1000 * min(max(0, until - time.monotonic()), TICK)):
            if descriptor == self._bell.fileno():
                self._bell.silence()
                continue
            self._engine.look()
            try:
                self._db.read_notices()
            except Exception:
                self._db.disconnect()  # If it stays down, the next query will say so.

    # Stopping

    def _stop(self, by: float) -> None:
        self._stop_by = min(self._stop_by, by)
        self._retiring = True
        self._bell.ring()

    def _retire_if_spent(self) -> None:
        plan, done, now = self._plan, self._engine.jobs_run, time.monotonic()
        if not self._engine.is_idle:
            self._busy_at = now
        if self._retiring:
            return
        if self._lane is Lane.ALONE and now - self._busy_at > ALONE_IDLE_SECONDS:
            self._stop(math.inf)
        elif plan.max_jobs and done >= plan.max_jobs and self._lane is Lane.SHARED:
            logger.info("Process %s retires after %s jobs.", os.getpid(), done)
            self._stop(math.inf)
        elif plan.max_memory and done and (peak := _peak_megabytes()) > plan.max_memory:
            logger.info("Process %s retires at %.0f MB.", os.getpid(), peak)
            self._stop(math.inf)

    def _wind_down(self) -> None:
        if self._announced_stop_by != self._stop_by:
            self._announced_stop_by = self._stop_by
            self._tell(messages.Retiring(self._stop_by))
        self._pool.give_back(stale_at=math.inf)
        # A process that only retires waits for its handlers, however long they take.
        if self._stop_by < math.inf:
            for claim in self._pool.running_since(math.inf):
                claim.stopping = True

    def _leave(self) -> None:
        """The supervisor frees what is left, once the handlers that hold it are really gone."""
        with suppress(Exception):
            self._engine.save_statistics()
        self._tell(messages.Leaving())
        if self._orphaned:
            with suppress(Exception):
                if not self._abandoned_handler:
                    recovery.free(self._db, recovery.Departure.stopped(self._worker_id))
                workers.remove(self._db, [self._worker_id])
        if self._orphaned or self._abandoned_handler or not self._pool.is_empty:
            os._exit(0)  # The only way to stop a sync handler.
        self._db.disconnect()

    # The link to the supervisor

    def _tell(self, message: object) -> None:
        with self._link_lock, suppress(OSError):
            self._link.send(message)

    def _mind_the_link(self) -> None:
        """Obeys the supervisor, and tells it if the turns stand still while this thread can run."""
        tick = min(TICK, settings().worker_timeout / 4)
        rounds, stalled, tick_at = self._rounds, 0.0, time.monotonic() + tick
        try:
            while True:
                if self._link.poll(max(0, tick_at - time.monotonic())):
                    self._obey(self._link.recv())
                    continue
                # Counted in ticks, so that time in which a handler held the GIL does not count.
                was_stalled = stalled > 2 * TICK
                stalled = stalled + tick if rounds == self._rounds else 0
                if was_stalled or stalled > 2 * TICK:
                    self._tell(messages.Stalled(stalled))
                rounds, tick_at = self._rounds, time.monotonic() + tick
        except (EOFError, OSError):
            self._stop_as_orphan()

    def _obey(self, message: object) -> None:
        match message:
            case messages.Lease(until):
                if time.monotonic() > self._lease_until:
                    self._engine.look()
                self._lease_until = until
            case messages.Look():
                self._engine.look()
            case messages.Stop(by):
                self._stop(by)
            case messages.TimeOut(claim):
                if self._pool.abandon(claim):
                    self._abandoned_handler = True
                    self._stop(time.monotonic() + self._plan.grace)
                self._tell(messages.Timer(claim, None))
        self._bell.ring()

    def _stop_as_orphan(self) -> None:
        """With no heartbeats, it must be gone before other workers take its jobs."""
        self._orphaned = True
        self._stop(min(time.monotonic() + self._plan.grace, self._lease_until))


def _peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)
