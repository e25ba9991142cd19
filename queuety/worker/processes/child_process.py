"""A child process, as its parent sees it."""

import logging
import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import psutil

from queuety.conf import settings
from queuety.engine.recovery import ProcessExit
from queuety.worker.processes import messages
from queuety.worker.processes.forking import EXIT_SECONDS, fork, kill_process
from queuety.worker.processes.ipc import Link, Phase, SharedStatus, wait_for_any

#: How long a child has to answer an order to stop, before it is killed.
KILL_TIMEOUT = 2.0
#: How long a process may take over its exit hooks when nothing is waiting for it.
SLOW_EXIT_SECONDS = 30.0
#: How long a handler's process may outlive its timeout.
TIMEOUT_MARGIN = 4.5
#: How often a child is checked for having been stopped by a signal or a debugger.
FREEZE_CHECK_INTERVAL = 1.0

logger = logging.getLogger("queuety.worker")


class ChildProcess:
    """Forks a process, and kills it if it freezes, overruns a timeout or will not stop."""

    def __init__(
        self,
        name: str,
        main: Callable[[Link, SharedStatus], object],
        *,
        cells: int = 1,
        given: Link | None = None,
    ) -> None:
        self.status = SharedStatus(cells)
        self.link, theirs = Link.pair()
        kept = [theirs, given] if given else [theirs]
        self.pid = fork(name, lambda: main(theirs, self.status), kept)
        self.started_at = time.monotonic()
        self.stop_by = math.inf
        self.stalled_for = 0.0
        self._kill_at = math.inf
        self._exit_is_deliberate = False
        self._was_killed = False
        self._frozen_for = 0.0
        self._freeze_check_at = self.started_at + FREEZE_CHECK_INTERVAL

    def handle(self, message: object) -> None:
        match message:
            case messages.Stalled(seconds):
                self.stalled_for = seconds
            case messages.Notice.LEAVING:
                self._exit_is_deliberate = True
                now = time.monotonic()
                # It has answered the order to stop, so it gets more time to run its exit hooks.
                self._kill_at = min(now + SLOW_EXIT_SECONDS, max(now, self.stop_by) + EXIT_SECONDS)

    def stop(self, by: float) -> None:
        if by < self.stop_by:
            self.stop_by = by
            self.link.post(messages.Stop(by))
            allowed = EXIT_SECONDS if self._exit_is_deliberate else KILL_TIMEOUT
            self._kill_at = min(self._kill_at, by + allowed)

    def supervise(self, now: float) -> float:
        """Read the process's messages, and kill it if it is past a limit. Return when to repeat."""
        for message in self.link.receive():
            self.handle(message)
        if now >= self._freeze_check_at:
            self._freeze_check_at = now + FREEZE_CHECK_INTERVAL
            # Counted in checks, so that a time in which the whole host was frozen does not count.
            self._frozen_for = self._frozen_for + FREEZE_CHECK_INTERVAL if self._is_frozen() else 0
        overrun_at = self.status.deadline + TIMEOUT_MARGIN
        if self._frozen_for > settings().worker_timeout:
            self.kill(f"it has been frozen for {self._frozen_for:.0f} s")
        elif now >= overrun_at:
            self.kill("its handler has timed out, and did not stop")
        elif now >= self._kill_at:
            self.kill("it did not stop when it was told to")
        if self._was_killed or self.link.has_ended:
            return now + 0.002  # It is about to exit, and no descriptor will tell when.
        flush_at = math.inf if self.link.flush() else now + 0.01
        return min(self._kill_at, overrun_at, flush_at)

    def _is_frozen(self) -> bool:
        with suppress(psutil.Error, OSError):  # No descriptor may be free to read its status.
            status = psutil.Process(self.pid).status()
            return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def kill(self, reason: str) -> None:
        """Kill the process and every program that it has started."""
        if not self._was_killed:
            logger.warning("Killing process %s: %s.", self.pid, reason)
            self._exit_is_deliberate = self._was_killed = True
            kill_process(self.pid)

    def process_exit(self, worker_id: int) -> ProcessExit | None:
        """Return what the process's exit means for its jobs, or None while it lives."""
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:  # The project ignores SIGCHLD, so the status is lost.
            pid, status = self.pid, 0
        if not pid:
            return None
        for message in self.link.receive():
            self.handle(message)
        self.link.close()
        timed_out = self.status.deadline <= time.monotonic()
        if self.status.phase is not Phase.EXITING:
            with suppress(OSError):  # Its programs must not run beside its jobs' next attempts.
                os.killpg(self.pid, signal.SIGKILL)
        if self._exit_is_deliberate or timed_out or self._is_stopping_early():
            process_exit = ProcessExit.stopped(worker_id)
        else:
            how = _describe(os.waitstatus_to_exitcode(status))
            logger.error("Process %s %s.", self.pid, how)
            process_exit = ProcessExit.crashed(worker_id, how)
        overran = frozenset([self.status.key()] if timed_out else [])
        return replace(process_exit, stages=self.status.stages(), timed_out=overran)

    def wait(self, worker_id: int = 0, seconds: float = math.inf) -> ProcessExit | None:
        """Supervise the process until it exits. Return None if it outlives `seconds`."""
        give_up_at = time.monotonic() + seconds
        while True:
            due = min(self.supervise(now := time.monotonic()), now + FREEZE_CHECK_INTERVAL)
            if (process_exit := self.process_exit(worker_id)) or now >= give_up_at:
                return process_exit
            wait_for_any([] if self.link.has_ended else [self.link], min(due, give_up_at) - now)

    def _is_stopping_early(self) -> bool:
        """Return whether it was stopped before it had begun any job."""
        return self.stop_by < math.inf and not self.status.stages()


def _describe(code: int) -> str:
    if code < 0:
        with suppress(ValueError):
            return f"was killed by {signal.Signals(-code).name}"
    return f"exited with code {code}"
