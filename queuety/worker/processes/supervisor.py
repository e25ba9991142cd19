"""The worker's main process, which forks all the others and keeps them alive.

It runs no handlers, not even logging's, and has no threads or connections, so it is safe to fork.
"""

import gc
import logging
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from queuety.conf import settings
from queuety.db import forks
from queuety.db.workers import WorkerRecord
from queuety.engine.recovery import ProcessExit
from queuety.jobs.lifecycle import Ending
from queuety.statuses import Lane
from queuety.worker.config import WorkerConfig
from queuety.worker.maintenance.process import CLOSING_SECONDS
from queuety.worker.processes import forking, messages, systemd
from queuety.worker.processes.child_process import ChildProcess
from queuety.worker.processes.ipc import WakeupPipe, wait_for_any
from queuety.worker.processes.log_process import SupervisorLog
from queuety.worker.processes.messages import Heartbeat
from queuety.worker.processes.stop_signals import on_stop_signals
from queuety.worker.processes.supervised import SupervisedMaintenance, SupervisedWorker

TICK = 1.0
#: A child that dies younger than this, before it has run a job, counts towards the back-off.
MIN_UPTIME = 5.0
FREE_DEATHS = 3
MAX_BACKOFF = 10.0
#: The seconds that systemd is asked to allow for a stop, on top of the grace period.
STOPPING_MARGIN = 10.0

logger = logging.getLogger("queuety.worker")


class Supervisor:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._wakeup = WakeupPipe()
        self._log = SupervisorLog()
        self._maintenance: SupervisedMaintenance | None = None
        self._workers: list[SupervisedWorker] = []
        #: The processes that have exited and may still hold jobs, by their ids.
        self._unfreed: dict[int, tuple[WorkerRecord, ProcessExit]] = {}
        self._heartbeat = Heartbeat(-math.inf, frozenset(), math.inf)
        self._wanted = {Lane.SHARED: config.processes, Lane.HOOKS: 1, Lane.ALONE: 0}
        # In these two, None stands for the maintenance process.
        self._early_deaths: Counter[Lane | None] = Counter()
        self._spawn_after = defaultdict[Lane | None, float](float)
        self._is_drained = False
        self._stop_by = math.inf
        self._told_to_stop_by = math.inf
        self._status = ""
        self._watchdog = systemd.Watchdog(config.health_file)
        self._feed_at = 0.0 if self._watchdog.interval < math.inf else math.inf

    def stop(self) -> None:
        """Stop the worker. The first call gives handlers their grace, and a second does not."""
        self._stop_by = time.monotonic() + (self._config.grace if self._stop_by == math.inf else 0)
        self._wakeup.wake()

    def run(self) -> None:
        forks.make_paths_absolute()
        forks.close_all()
        gc.freeze()  # A collection here would copy the memory that the children share.
        try:
            with on_stop_signals(lambda number: self.stop()), self._log:
                self._announce()
                self._supervise()
                logger.info("Worker %s has stopped.", os.getpid())
        finally:
            self._wakeup.close()
            gc.unfreeze()

    def _announce(self) -> None:
        config = self._config
        logger.info(
            "Worker %s serves %s with %s x %s threads.",
            os.getpid(),
            ", ".join(config.queues) if config.queues else "every queue",
            config.processes,
            config.threads,
        )
        forking.warn_of_threads()
        self._log.check(time.monotonic())

    def _supervise(self) -> None:
        try:
            while self._workers or self._stop_by == math.inf:
                self._sleep(self._check(time.monotonic()))
        except BaseException:
            for worker in self._workers:
                for process in worker.living:
                    process.kill("its supervisor has failed")
            raise
        finally:
            self._stop_maintenance()

    @property
    def _children(self) -> list[ChildProcess]:
        living = [process for worker in self._workers for process in worker.living]
        return [*living, *filter(None, (self._maintenance, self._log.process))]

    def _check(self, now: float) -> float:
        """Check on every child, and return the time at which there is next something to do."""
        due = [self._check_maintenance(now), *map(self._check_worker, list(self._workers))]
        if self._is_drained and self._stop_by == math.inf:
            self.stop()
        if self._stop_by < math.inf:
            self._stop_children()
            due.append(math.inf if self._workers else now)
        else:
            due += [self._spawn_missing(lane, now) for lane in Lane]
        if maintenance := self._maintenance:
            records = [each.worker for each in self._workers if not each.exit]
            records += [record for record, _ in self._unfreed.values()]
            pids = [child.pid for child in self._children if child is not maintenance]
            due.append(maintenance.keep_informed(records, pids))
            if not maintenance.may_drain and self._has_both_lanes(lambda each: each.has_caught_up):
                maintenance.may_drain = True
                maintenance.link.post(messages.Notice.CAUGHT_UP)
        forking.reap_as_init({child.pid for child in self._children})
        return min(*due, self._report(now), self._log.check(now))

    def _sleep(self, until: float) -> None:
        links = [child.link for child in self._children if not child.link.has_ended]
        wait_for_any([self._wakeup, *links], min(until - time.monotonic(), TICK))
        self._wakeup.clear()

    # The maintenance process

    def _check_maintenance(self, now: float) -> float:
        if not (maintenance := self._maintenance):
            return self._spawn_maintenance(now)
        due = maintenance.supervise(now)
        if maintenance.process_exit(0):
            self._maintenance = None
            self._back_off(None, now - maintenance.started_at < MIN_UPTIME, now)
            return now
        return due

    def _spawn_maintenance(self, now: float) -> float:
        if now >= self._spawn_after[None]:
            try:
                self._maintenance = SupervisedMaintenance(self._config, self._act_on)
            except OSError as error:
                return self._postpone(None, now, error)
            for _, process_exit in self._unfreed.values():
                self._maintenance.link.post(process_exit)
        return self._spawn_after[None]

    def _act_on(self, message: object) -> None:
        match message:
            case Heartbeat():
                self._heartbeat = message
            case messages.Poll(lane):
                self._wanted[lane] = max(1, self._wanted[lane])
                for worker in self._serving(lane):
                    worker.link.post(message)
            case messages.Freed(worker_id):
                self._unfreed.pop(worker_id, None)
            case messages.Notice.DRAINED:
                self._is_drained = True

    def _stop_maintenance(self) -> None:
        """Stop the maintenance process, once it has freed the jobs that the last processes held."""
        if self._unfreed and not self._maintenance:
            self._spawn_maintenance(math.inf)
        if maintenance := self._maintenance:
            maintenance.stop(time.monotonic() + CLOSING_SECONDS)
            maintenance.wait()

    # Worker processes

    def _check_worker(self, worker: SupervisedWorker) -> float:
        now, heartbeat, was_alive = time.monotonic(), self._heartbeat, not worker.exit
        due = worker.check(now)
        if not worker.exit:
            worker.renew_lease(heartbeat)
            if worker.worker.id in heartbeat.restarting and not worker.is_retiring:
                worker.retire()
            self._kill_if_stalled(worker, now)
            return due
        if was_alive:
            # Back off only if no job had started. A job that crashes processes is isolated instead.
            is_own_fault = worker.exit.ending is Ending.CRASHED and not worker.exit.stages
            self._back_off(worker.lane, is_own_fault and now - worker.started_at < MIN_UPTIME, now)
        if process_exit := worker.jobs_to_free():
            self._unfreed[process_exit.worker_id] = worker.worker, process_exit
            if self._maintenance:
                self._maintenance.link.post(process_exit)
        if not worker.handlers:
            self._workers.remove(worker)
        return due

    def _serving(self, lane: Lane) -> list[SupervisedWorker]:
        return [each for each in self._workers if each.lane is lane and not each.is_retiring]

    def _has_both_lanes(self, test: Callable[[SupervisedWorker], bool]) -> bool:
        """Return whether a process for jobs and a process for hooks both pass a test."""
        return all(any(map(test, self._serving(lane))) for lane in (Lane.SHARED, Lane.HOOKS))

    def _spawn_missing(self, lane: Lane, now: float) -> float:
        for _ in range(self._wanted[lane] - len(self._serving(lane))):
            if now < self._spawn_after[lane]:
                return self._spawn_after[lane]
            try:
                self._workers.append(SupervisedWorker(self._config, lane))
            except OSError as error:
                return self._postpone(lane, now, error)
        if lane is Lane.ALONE:
            self._wanted[lane] = 0  # It is not replaced until there is another suspect.
        return math.inf

    def _postpone(self, lane: Lane | None, now: float, error: OSError) -> float:
        logger.error("Cannot start a process: %s", error)
        self._spawn_after[lane] = now + TICK
        return now + TICK

    def _back_off(self, lane: Lane | None, died_early: bool, now: float) -> None:
        deaths = self._early_deaths[lane] = self._early_deaths[lane] + 1 if died_early else 0
        processes = self._config.processes if lane is Lane.SHARED else 1
        if (excess := deaths - FREE_DEATHS * processes) > 0:
            pause = min(0.25 * 2 ** min(excess, 10), MAX_BACKOFF)
            self._spawn_after[lane] = now + pause
            logger.warning("Processes keep dying. The next starts in %g s.", pause)

    def _kill_if_stalled(self, worker: SupervisedWorker, now: float) -> None:
        """Kill a worker process whose poller is stuck although the database answers."""
        heartbeat, timeout = self._heartbeat, settings().worker_timeout
        is_answering = heartbeat.is_recent and now - heartbeat.unbroken_since > timeout
        if is_answering and worker.stalled_for > timeout:
            worker.kill(f"its poller has been stuck for {worker.stalled_for:.0f} s")

    def _stop_children(self) -> None:
        if self._stop_by < self._told_to_stop_by:
            self._told_to_stop_by = self._stop_by
            if not self._is_drained:
                grace = max(0, self._stop_by - time.monotonic())
                logger.info("Stopping. Running handlers have %.0f s to finish.", grace)
            for worker in self._workers:
                worker.stop(self._stop_by)

    # systemd and the health file

    def _report(self, now: float) -> float:
        """Keep systemd informed. Return when the watchdog is next to be fed."""
        connected, maintenance = self._heartbeat.is_recent, self._maintenance
        is_complete = self._has_both_lanes(lambda each: each.is_ready)
        if self._stop_by < math.inf:
            needed = round((self._config.grace + STOPPING_MARGIN) * 1e6)
            self._set_status("Stopping", "STOPPING=1", f"EXTEND_TIMEOUT_USEC={needed}")
        elif is_complete and connected:
            is_starting = not self._status
            self._set_status("Working", "READY=1")
            if is_starting and self._status:
                logger.info("Worker %s is ready.", os.getpid())
        elif self._status:
            self._set_status("Replacing a process" if connected else "Waiting for the database")
        if now >= self._feed_at:
            stalled = any(each.stalled_for for each in self._workers if not each.exit)
            progressing = self._stop_by < math.inf or not connected or (is_complete and not stalled)
            is_maintained = maintenance and maintenance.stalled_for < settings().worker_timeout
            if not (progressing and is_maintained):
                return now + min(TICK, self._watchdog.interval)
            self._watchdog.feed()
            self._feed_at = now + self._watchdog.interval
        return self._feed_at

    def _set_status(self, status: str, *assignments: str) -> None:
        if status != self._status and systemd.notify(*assignments, f"STATUS={status}"):
            self._status = status
