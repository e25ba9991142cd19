"""The maintenance process, which does all the supervisor's work on the database.

If the supervisor dies, this process kills whatever outlives it, and frees those processes' jobs.
"""

import logging
import os
import time

import psutil

from queuety.conf import settings
from queuety.engine.recovery import ProcessExit
from queuety.worker.config import WorkerConfig
from queuety.worker.maintenance.database_probe import VERDICT_SECONDS, DatabaseProbe
from queuety.worker.maintenance.heartbeats import BEATS_PER_TIMEOUT
from queuety.worker.maintenance.tasks import UrgentTasks
from queuety.worker.maintenance.thread import MaintenanceThread
from queuety.worker.processes import messages
from queuety.worker.processes.forking import EXIT_SECONDS, exit_process, kill_process
from queuety.worker.processes.ipc import Link
from queuety.worker.processes.stop_signals import take_stop_signals

#: How long the last jobs may take to be given back. After that, other workers will free them.
CLOSING_SECONDS = 3.0

logger = logging.getLogger("queuety.worker")


class MaintenanceProcess:
    def __init__(self, config: WorkerConfig, link: Link) -> None:
        self._config = config
        self._link = link
        self._urgent_tasks = UrgentTasks(config, link.send)
        self._watched: dict[int, psutil.Process] = {}
        #: For each thread, its `progress_count` and the time at which that value was first seen.
        self._progress: dict[MaintenanceThread, tuple[int, float]] = {}
        self._reported_count = 0
        self._probe = DatabaseProbe()

    def run(self) -> None:
        take_stop_signals(lambda number: None)  # It is needed until the supervisor's last moment.
        self._urgent_tasks.start()
        is_stopping = False
        while not (is_stopping or self._link.has_ended):
            for message in self._link.receive(timeout=1):
                is_stopping |= isinstance(message, messages.Stop)
                self._handle(message)
            self._probe.update(self._working_for(self._urgent_tasks))
        if not is_stopping:
            self._end_orphans()
        self._urgent_tasks.close(CLOSING_SECONDS)
        self._link.send(messages.Notice.LEAVING)
        exit_process()

    def _handle(self, message: object) -> None:
        match message:
            case messages.Beat(workers):
                self._urgent_tasks.beat(workers)
                self._link.send(messages.Stalled(self._stalled_for(self._urgent_tasks)))
                self._check_background_tasks()
            case messages.Watch(pids):
                self._watched = {pid: each for pid in pids if (each := self._process(pid))}
            case messages.Notice.CAUGHT_UP:
                self._urgent_tasks.has_unblocked = True
            case ProcessExit():
                self._urgent_tasks.free_jobs_of(message)

    def _process(self, pid: int) -> psutil.Process | None:
        """Return a process. psutil notes when it began, so a reused pid is not mistaken for it."""
        try:
            return self._watched.get(pid) or psutil.Process(pid)
        except psutil.Error:
            return None

    def _stalled_for(self, thread: MaintenanceThread) -> float:
        """Return for how many seconds the thread has been stuck although the database answers."""
        return min(self._working_for(thread), time.monotonic() - self._probe.slow_at)

    def _working_for(self, thread: MaintenanceThread) -> float:
        """Return for how many seconds the thread has been in one piece of work."""
        progress_count, since = self._progress.get(thread, (0, 0.0))
        if progress_count != thread.progress_count or progress_count % 2 == 0:
            since = time.monotonic()
        self._progress[thread] = thread.progress_count, since
        return time.monotonic() - since

    def _check_background_tasks(self) -> None:
        """Log if schedules or retention are stuck. A new process would only meet the same work."""
        seconds = self._stalled_for(background := self._urgent_tasks.background)
        progress_count = background.progress_count
        is_stuck = seconds > max(settings().worker_timeout, VERDICT_SECONDS)
        if is_stuck and progress_count != self._reported_count:
            self._reported_count = progress_count
            logger.error("Schedules and retention have been stuck for %.0f s.", seconds)

    def _end_orphans(self) -> None:
        """Wait for orphaned processes to exit. Kill any that remain before heartbeats expire."""
        logger.error("The supervisor has died, so process %s stops its worker.", os.getpid())
        unclaimed_for = settings().worker_timeout * (1 - 1 / BEATS_PER_TIMEOUT)
        give_up_at = time.monotonic() + min(self._config.grace + EXIT_SECONDS, unclaimed_for)
        orphans = list(self._watched.values())
        while orphans and time.monotonic() < give_up_at:
            time.sleep(0.02)
            orphans = [each for each in orphans if _is_alive(each)]
        for each in orphans:
            kill_process(each.pid)
        for worker in self._urgent_tasks.heartbeats.workers:
            self._urgent_tasks.free_jobs_of(ProcessExit.stopped(worker.id))


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
