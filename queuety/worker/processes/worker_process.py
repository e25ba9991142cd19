"""A worker process, which claims and runs jobs until its supervisor stops it, or it retires."""

import gc
import logging
import math
import os
import time
from concurrent.futures import Future
from contextlib import suppress
from itertools import count

from queuety import clock
from queuety.conf import settings
from queuety.db import dedicated_database
from queuety.engine.outage import Outage
from queuety.engine.recovery import ProcessExit
from queuety.statuses import Lane
from queuety.worker.config import WorkerConfig, queues_of
from queuety.worker.polling.poller import Poller
from queuety.worker.processes import forking, messages
from queuety.worker.processes.ipc import Cells, Link, Phase, SharedStatus, WakeupPipe, wait_for_any
from queuety.worker.processes.isolation import Exit, HandlerProcesses
from queuety.worker.processes.stop_signals import on_stop_signals
from queuety.worker.running import open_connections
from queuety.worker.running.pool import Pool
from queuety.worker.running.thread_count import size_for

#: The poll interval of the lanes that the supervisor notifies, and the database does not.
SUPERVISED_POLL_INTERVAL = 1.0
#: A process for suspect jobs leaves after this long without one.
ALONE_IDLE_SECONDS = 3.0
TICK = 1.0
MEMORY_CHECK_INTERVAL = 0.1

logger = logging.getLogger("queuety.worker")


class WorkerProcess:
    def __init__(
        self, config: WorkerConfig, lane: Lane, worker_id: int, link: Link, status: SharedStatus
    ) -> None:
        self._config = config
        self._lane = lane
        self._worker_id = worker_id
        self._link = link
        self._status = status
        self._wakeup = WakeupPipe()
        self._db = dedicated_database()
        open_connections.set_up_process(engine=self._db.connection)
        self._handler_processes = HandlerProcesses(self._start_handler_process)
        self._handler_exits: dict[int, Future[ProcessExit]] = {}
        self._handler_numbers = count()
        size = size_for(lane, config.threads)
        self._pool = Pool(size, self._handler_processes, Cells(status), self._wakeup.wake)
        self._poller = Poller(self._db, self._pool, worker_id, lane, queues_of(lane, config.queues))
        self._lease_until = 0.0
        self._stop_by = math.inf
        self._retiring = False
        self._announced_stop_by: float | None = None
        self._notifications: int | None = None
        self._listening_on: object = None
        self._rounds = 0
        self._busy_at = time.monotonic()
        self._check_memory_at = 0.0

    def run(self) -> None:
        with on_stop_signals(lambda number: self._stop(time.monotonic() + self._config.grace)):
            forking.start_thread("queuety-link", self._serve_link)
            self._link.send(messages.Notice.READY)
            gc.freeze()  # Otherwise each full collection would walk all of Django.
            self._work_until_stopped()
            self._leave()

    def _work_until_stopped(self) -> None:
        outage = Outage(self._db)
        while True:
            self._rounds += 1
            out_of_time = time.monotonic() >= self._stop_by
            if self._retiring:
                self._prepare_to_stop()
            try:
                # The first lease also sets the clock, which timers need.
                wake_at = self._work() if self._lease_until else math.inf
                outage.end()
            except Exception as error:
                wake_at = time.monotonic() + outage.note_failure(error)
            self._retire_if_due()
            if out_of_time or (self._retiring and self._poller.is_idle):
                return
            self._sleep(min(wake_at, self._stop_by))

    def _work(self) -> float:
        self._listen()
        had_caught_up = self._poller.unblocker.has_caught_up
        wake_at = self._poller.work(self._max_claims())
        if self._poller.unblocker.has_caught_up and not had_caught_up:
            self._link.send(messages.Notice.CAUGHT_UP)
        return 0 if self._poller.may_claim_more and self._max_claims() else wake_at

    def _max_claims(self) -> float:
        if self._retiring or time.monotonic() > self._lease_until:
            return 0
        if self._config.max_jobs and self._lane is Lane.SHARED:
            return max(
                0, self._config.max_jobs - self._poller.finished.count - self._pool.uncollected
            )
        return math.inf

    def _listen(self) -> None:
        """Subscribe each new connection. Only the shared lane is woken by the database."""
        if self._lane is not Lane.SHARED:
            self._poller.poll_interval = SUPERVISED_POLL_INTERVAL
        elif self._listening_on is None or self._listening_on is not self._db.connection.connection:
            self._db.connection.ensure_connection()
            self._notifications = self._db.listen(self._poller.notify)
            self._listening_on = self._db.connection.connection
            notified = self._notifications is not None
            self._poller.poll_interval = (
                self._db.NOTIFIED_POLL_INTERVAL if notified else self._db.POLL_INTERVAL
            )
            self._poller.notify()

    def _sleep(self, until: float) -> None:
        sources: list[object] = [self._wakeup]
        if self._notifications is not None and self._listening_on is self._db.connection.connection:
            sources.append(self._notifications)
        for descriptor in wait_for_any(sources, min(until - time.monotonic(), TICK)):
            if descriptor == self._wakeup.fileno():
                self._wakeup.clear()
                continue
            self._poller.notify()
            try:
                self._db.read_notifications()
            except Exception:
                self._db.disconnect()  # If it stays down, the next query will say so.

    # Stopping

    def _stop(self, by: float) -> None:
        self._stop_by = min(self._stop_by, by)
        self._retiring = True
        self._wakeup.wake()

    def _retire_if_due(self) -> None:
        config, done, now = self._config, self._poller.finished.count, time.monotonic()
        if not self._poller.is_idle:
            self._busy_at = now
        self._handler_processes.close_idle()
        self._pool.move_past_stuck_work()
        blocked_for = self._pool.async_handlers.blocked_for()
        if is_blocked := blocked_for > settings().worker_timeout:
            self._pool.async_handlers.give_back_queued()
        if self._retiring:
            return
        if is_blocked:
            logger.error(
                "An async handler has blocked the event loop for %.0f s, so process %s retires.",
                blocked_for,
                os.getpid(),
            )
            self._stop(math.inf)
        elif self._lane is Lane.ALONE and now - self._busy_at > ALONE_IDLE_SECONDS:
            self._stop(math.inf)
        elif config.max_jobs and done >= config.max_jobs and self._lane is Lane.SHARED:
            logger.info("Process %s retires after %s jobs.", os.getpid(), done)
            self._stop(math.inf)
        elif config.max_memory and done and (now > self._check_memory_at or self._poller.is_idle):
            self._check_memory_at = now + MEMORY_CHECK_INTERVAL
            if (size := forking.megabytes()) > config.max_memory:
                logger.info("Process %s retires at %.0f MB.", os.getpid(), size)
                self._stop(math.inf)

    def _prepare_to_stop(self) -> None:
        if self._announced_stop_by != self._stop_by:
            self._announced_stop_by = self._stop_by
            self._link.send(messages.Retiring(self._stop_by))
        self._pool.give_back(stale_at=math.inf)
        self._handler_processes.close_idle(0)
        # A process that only retires waits for its handlers, however long they take.
        if self._stop_by < math.inf:
            for claim in self._pool.running_since(math.inf):
                claim.stopping = True

    def _leave(self) -> None:
        """Exit. The supervisor frees any jobs that are left, once their handlers are gone."""
        with suppress(Exception):
            self._poller.finished.save_statistics()
        self._db.disconnect()
        self._handler_processes.close_idle(0)
        if not self._pool.uncollected:
            self._status.phase = Phase.EXITING
        self._link.send(messages.Notice.LEAVING)
        forking.exit_process(stops_handlers=self._pool.uncollected > 0)

    # The link to the supervisor

    def _start_handler_process(self, jobs: Link) -> Exit:
        """Ask the supervisor for a handler process. This one has threads, so it must not fork."""
        number = next(self._handler_numbers)
        ended = self._handler_exits[number] = Future[ProcessExit]()
        if not self._link.send(messages.StartHandlerProcess(number), jobs):
            raise OSError("The supervisor has died.")

        def exit(is_expected: bool) -> ProcessExit | None:
            with suppress(TimeoutError):
                return ended.result(TICK if is_expected else 0)
            is_lost = is_expected and self._link.has_ended
            return ProcessExit.stopped(self._worker_id) if is_lost else None

        return exit

    def _serve_link(self) -> None:
        """Handle the supervisor's messages, and tell it if the poller's thread is stuck."""
        tick = min(TICK, settings().worker_timeout / 4)
        rounds, stalled, tick_at = self._rounds, 0.0, time.monotonic() + tick
        while not self._link.has_ended:
            for message in self._link.receive(max(0, tick_at - time.monotonic())):
                self._handle(message)
            if time.monotonic() >= tick_at:
                # Counted in ticks, so that time in which a handler held the GIL does not count.
                was_stalled = stalled > 2 * TICK
                stalled = stalled + tick if rounds == self._rounds else 0
                if was_stalled or stalled > 2 * TICK:
                    self._link.send(messages.Stalled(stalled))
                rounds, tick_at = self._rounds, time.monotonic() + tick
        # The supervisor is dead, so heartbeats have stopped. Exit before the lease expires.
        self._stop(min(time.monotonic() + self._config.grace, self._lease_until))

    def _handle(self, message: object) -> None:
        match message:
            case messages.Lease(until, clock_offset):
                clock.offset = clock_offset
                if time.monotonic() > self._lease_until:
                    self._poller.notify()
                self._lease_until = until
            case messages.Poll():
                self._poller.notify()
            case messages.Stop(by):
                self._stop(by)
            case messages.HandlerProcessEnded(number, None):
                self._handler_exits.pop(number).set_exception(OSError("The fork failed."))
            case messages.HandlerProcessEnded(number, ProcessExit() as process_exit):
                self._handler_exits.pop(number).set_result(process_exit)
        self._wakeup.wake()
