"""The supervisor's two kinds of child: worker processes, and the maintenance process."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from queuety.conf import settings
from queuety.db.workers import WorkerRecord, new_id
from queuety.engine.recovery import ProcessExit
from queuety.statuses import Lane
from queuety.worker.config import WorkerConfig
from queuety.worker.maintenance.heartbeats import BEATS_PER_TIMEOUT
from queuety.worker.maintenance.process import MaintenanceProcess
from queuety.worker.processes import messages
from queuety.worker.processes.child_process import ChildProcess
from queuety.worker.processes.handler_process import start_handler_process
from queuety.worker.processes.ipc import CELLS, Link, Phase
from queuety.worker.processes.messages import Heartbeat
from queuety.worker.processes.worker_process import WorkerProcess

#: The share of WORKER_TIMEOUT for which one heartbeat lets a process go on claiming.
LEASE_SHARE = 2 / 3
#: A busy machine can keep the maintenance process from answering for this long.
MIN_SILENCE = 3.0
#: Connecting to a server that has vanished can take this long.
CONNECT_SECONDS = 10.0

logger = logging.getLogger("queuety.worker")


class SupervisedWorker(ChildProcess):
    """A process that claims jobs, with the handler processes that it has asked for.

    If it crashes, those finish their jobs and record the outcomes themselves.
    """

    def __init__(self, config: WorkerConfig, lane: Lane) -> None:
        worker_id = new_id()
        super().__init__(
            f"queuety-{lane}",
            lambda link, status: WorkerProcess(config, lane, worker_id, link, status).run(),
            cells=CELLS,
        )
        self.lane = lane
        self.worker = WorkerRecord(worker_id, self.pid, lane, config.queues)
        self.handlers: dict[int, ChildProcess] = {}
        self.is_ready = False
        self.has_caught_up = False
        self.is_retiring = False
        #: Set once the process itself has exited.
        self.exit: ProcessExit | None = None
        self._config = config
        self._reported: ProcessExit | None = None
        self._leased_at = -math.inf

    @property
    def living(self) -> list[ChildProcess]:
        return [*self.handlers.values()] if self.exit else [self, *self.handlers.values()]

    def handle(self, message: object) -> None:
        match message:
            case messages.Notice.READY:
                self.is_ready = True
            case messages.Notice.CAUGHT_UP:
                self.has_caught_up = True
            case messages.Retiring(by):
                self.stop(by)
            case messages.StartHandlerProcess(number):
                self._start_handler(number, self.link.attachments.popleft())
            case _:
                super().handle(message)

    def _start_handler(self, number: int, jobs: Link | None) -> None:
        try:
            if not jobs:
                raise OSError("The supervisor has too many open files")
            self.handlers[number] = handler = start_handler_process(self._config, jobs)
        except OSError as error:
            logger.error("Cannot start a process: %s", error)
            self.link.post(messages.HandlerProcessEnded(number, None))
        else:
            handler.stop(self.stop_by)

    def stop(self, by: float) -> None:
        self.is_retiring = True
        super().stop(by)
        for handler in self.handlers.values():
            handler.stop(by)

    def retire(self) -> None:
        """Have the process replaced now, and exit when its running handlers have finished."""
        self.is_retiring = True
        self.link.post(messages.Stop(math.inf))

    def renew_lease(self, heartbeat: Heartbeat) -> None:
        if self.worker.id in heartbeat.worker_ids and heartbeat.at > self._leased_at:
            self._leased_at = heartbeat.at
            until = heartbeat.at + LEASE_SHARE * settings().worker_timeout
            self.link.post(messages.Lease(until, heartbeat.clock_offset))

    def check(self, now: float) -> float:
        """Listen to the processes, and notice their exits. Return when to call this again."""
        due = [math.inf]
        if not self.exit:
            due.append(self.supervise(now))
            self.exit = self.process_exit(self.worker.id)
            self.is_retiring |= self.exit is not None
        for number, handler in list(self.handlers.items()):
            due.append(handler.supervise(now))
            if process_exit := handler.process_exit(self.worker.id):
                del self.handlers[number]
                self._note_handler_exit(number, process_exit, handler.status.phase)
        return now + 0.005 if self._awaits_idle_handlers else min(due)

    def _note_handler_exit(self, number: int, process_exit: ProcessExit, phase: Phase) -> None:
        if not self.exit:
            self.link.post(messages.HandlerProcessEnded(number, process_exit))
        elif phase is Phase.BUSY:
            self.exit = replace(
                process_exit,
                stages={**(self.exit.stages or {}), **(process_exit.stages or {})},
                timed_out=self.exit.timed_out | process_exit.timed_out,
            )

    @property
    def _awaits_idle_handlers(self) -> bool:
        """Whether a handler process is idle. It is about to exit, or to read one last claim."""
        phases = (handler.status.phase for handler in self.handlers.values())
        return self.exit is not None and Phase.IDLE in phases

    def jobs_to_free(self) -> ProcessExit | None:
        """Return a `ProcessExit` if more of the dead process's jobs can now be freed, or None."""
        states = [(each.status.phase, each.status) for each in self.handlers.values()]
        if not self.exit or any(phase is Phase.IDLE for phase, _ in states):
            return None
        running = frozenset(status.key() for phase, status in states if phase is Phase.BUSY)
        if self._reported and self._reported.still_running == running:
            return None
        self._reported = replace(self.exit, still_running=running)
        return self._reported


class SupervisedMaintenance(ChildProcess):
    """The process that records heartbeats, frees jobs and checks deadlines."""

    def __init__(self, config: WorkerConfig, tell: Callable[[object], None]) -> None:
        super().__init__(
            "queuety-upkeep", lambda link, status: MaintenanceProcess(config, link).run()
        )
        self._tell = tell
        self.may_drain = False
        self._workers: Sequence[WorkerRecord] = ()
        self._pids: Sequence[int] = ()
        self._beat_at = -math.inf
        self._silent_for = 0.0

    def handle(self, message: object) -> None:
        self._silent_for = 0
        super().handle(message)
        self._tell(message)

    def keep_informed(self, workers: Sequence[WorkerRecord], pids: Sequence[int]) -> float:
        """Ask for a heartbeat if one is due, or a process is new. Return when the next is due."""
        timeout, now = settings().worker_timeout, time.monotonic()
        if pids != self._pids:
            self._pids = pids
            self.link.post(messages.Watch(pids))
        if is_due := now >= self._beat_at:
            # Kill it early enough for its replacement to beat before other workers take the jobs.
            if self._silent_for >= max(timeout / 2, MIN_SILENCE):
                self.kill(f"it has not answered for {self._silent_for:.0f} s")
            elif self.stalled_for > timeout + CONNECT_SECONDS:
                self.kill(f"its work has been stuck for {self.stalled_for:.0f} s")
            self._silent_for += timeout / BEATS_PER_TIMEOUT
            self._beat_at = now + timeout / BEATS_PER_TIMEOUT
        if is_due or workers != self._workers:
            self._workers = workers
            self.link.post(messages.Beat(workers))
        return self._beat_at
