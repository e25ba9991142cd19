"""A child process, as its supervisor sees it."""

import logging
import math
import multiprocessing
import select
import signal
import time
from contextlib import suppress

from queuety.conf import settings
from queuety.db.workers import WorkerRecord, new_id
from queuety.jobs.context import ClaimKey
from queuety.statuses import Lane
from queuety.worker import child, messages
from queuety.worker.chores import Heartbeat
from queuety.worker.plan import Plan, Project
from queuety.worker.recovery import Departure

#: How long a child has to do as it is told before it is killed.
OBEDIENCE_SECONDS = 2.0
#: The share of WORKER_TIMEOUT for which one heartbeat lets a child go on claiming.
LEASE_SHARE = 2 / 3

logger = logging.getLogger("queuety.worker")


class Ward:
    def __init__(self, project: Project, plan: Plan, lane: Lane) -> None:
        spawn, worker_id = multiprocessing.get_context("spawn"), new_id()
        self.link, theirs = spawn.Pipe()
        self._process = spawn.Process(
            target=child.main, args=(project, plan, lane, worker_id, theirs), name=f"queuety-{lane}"
        )
        self._process.start()
        theirs.close()
        self.lane = lane
        self.worker = WorkerRecord(worker_id, self._process.pid or 0, lane, plan.queues)
        self.sentinel = self._process.sentinel
        self.born_at = time.monotonic()
        self.is_ready = False
        self.is_retiring = False
        self.stalled_for = 0.0
        self._timers: dict[ClaimKey, float] = {}
        self._unanswered: dict[ClaimKey, float] = {}
        self._timed_out: set[ClaimKey] = set()
        self._kill_at = math.inf
        self._leased_at = -math.inf
        self._exit_is_deliberate = False

    def send(self, message: object) -> None:
        """Never waits. A child that has stopped reading is dealt with by the timers."""
        if self.link.closed:
            return
        room = select.poll()
        room.register(self.link, select.POLLOUT)
        if room.poll(0):
            with suppress(OSError):
                self.link.send(message)

    def listen(self) -> None:
        try:
            while not self.link.closed and self.link.poll():
                self._hear(self.link.recv())
        except (EOFError, OSError):
            self.link.close()

    def _hear(self, message: object) -> None:
        match message:
            case messages.Timer(claim, at):
                self._unanswered.pop(claim, None)
                self._timers.pop(claim, None)
                if at is not None:
                    self._timers[claim] = at
            case messages.Ready():
                self.is_ready = True
            case messages.Stalled(seconds):
                self.stalled_for = seconds
            case messages.Retiring(by):
                self._expect_exit(by)
            case messages.Leaving():
                self._exit_is_deliberate = True
                self._expect_exit(time.monotonic())

    def stop(self, by: float) -> None:
        self.send(messages.Stop(by))
        self._expect_exit(by)

    def _expect_exit(self, by: float) -> None:
        self.is_retiring = True
        self._kill_at = min(self._kill_at, by + OBEDIENCE_SECONDS)

    def renew_lease(self, heartbeat: Heartbeat) -> None:
        if self.worker.id in heartbeat.worker_ids and heartbeat.at > self._leased_at:
            self._leased_at = heartbeat.at
            self.send(messages.Lease(heartbeat.at + LEASE_SHARE * settings().worker_timeout))

    def enforce_timers(self, now: float) -> float:
        """Returns when they next need attention."""
        for claim in [claim for claim, at in self._timers.items() if at <= now]:
            del self._timers[claim]
            self._timed_out.add(claim)
            self._unanswered[claim] = now + OBEDIENCE_SECONDS
            self.send(messages.TimeOut(claim))
        kill_at = min([self._kill_at, *self._unanswered.values()])
        if kill_at <= now:
            self.kill("it did not stop when it was told to")
            return math.inf
        return min([kill_at, *self._timers.values()])

    def kill(self, reason: str) -> None:
        if self._process.exitcode is None:
            logger.warning("Killing process %s: %s.", self.worker.pid, reason)
            self._exit_is_deliberate = True
            self._process.kill()
            self._process.join(OBEDIENCE_SECONDS)

    def departure(self) -> Departure | None:
        """None while the process lives."""
        if (code := self._process.exitcode) is None:
            return None
        self.listen()
        self.link.close()
        timed_out = frozenset(self._timed_out)
        if self._exit_is_deliberate or (self.is_retiring and not self.is_ready):
            return Departure.stopped(self.worker.id, timed_out)
        how = f"exited with code {code}"
        if code < 0:
            with suppress(ValueError):
                how = f"was killed by {signal.Signals(-code).name}"
        logger.error("Process %s %s.", self.worker.pid, how)
        return Departure.crashed(self.worker.id, how, timed_out)
