"""Enforcing a handler's `timeout`.

Only a process can be stopped for certain, so under a worker such a handler runs in a handler
process. A `ProcessTimeout` raises `TimedOut` in it, and the process then exits. If it does not, the
supervisor sees the deadline in shared memory and kills it. In a program's own process, `alarm` can
only raise the exception.
"""

import math
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from queuety.jobs.context import Claim
from queuety.worker.processes.ipc import SharedStatus
from queuety.worker.running import calling

#: A handler gets at least this long to be imported. Its timeout starts when it is called.
IMPORT_SECONDS = 60.0
#: How long a handler that has timed out has for its `finally` blocks.
UNWIND_SECONDS = 0.5
#: The alarm repeats this often, in case the handler swallows the exception.
REPEAT_SECONDS = 0.5
MAX_ALARM_SECONDS = 10**8  # macOS takes no more.


class Interrupted(BaseException):
    """Raised into a handler by a worker that cannot wait for it any longer."""


class TimedOut(Interrupted):
    """Raised into a handler at its `timeout`."""


class ProcessTimeout:
    """The timeout of the handler that a handler process is running on its main thread."""

    def __init__(self, status: SharedStatus) -> None:
        self._status = status
        self._is_interrupting = False
        self.has_unwound = threading.Event()
        # Python programs do not use SIGURG, so SIGALRM and the others are left to handlers.
        signal.signal(signal.SIGURG, self._on_signal)

    @property
    def seconds_left(self) -> float:
        return self._status.deadline - time.monotonic()

    def start(self, claim: Claim) -> None:
        if timeout := claim.options.timeout:
            self._end_in(max(timeout, IMPORT_SECONDS))
            claim.on_call = lambda: self._end_in(timeout)

    def cancel(self) -> None:
        self._end_in(math.inf)

    def has_passed(self, claim: Claim) -> bool:
        """Return whether the handler is out of time. An async one may have noticed that first."""
        if claim.timed_out or self.seconds_left <= 0:
            claim.timed_out = True
            self._end_in(min(0, self.seconds_left))
        return claim.timed_out

    def interrupt(self) -> None:
        """From another thread, raise `TimedOut` in the handler and let it unwind."""
        self._is_interrupting = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        self.has_unwound.wait(UNWIND_SECONDS)

    def _end_in(self, seconds: float) -> None:
        self._status.deadline = time.monotonic() + seconds

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_interrupting:
            _raise_in_the_handler(number, frame)


@contextmanager
def alarm(seconds: float | None) -> Iterator[None]:
    """Raise `TimedOut` in the handler after this long, unless the program uses SIGALRM itself."""
    can_ring = hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()
    if not (seconds and can_ring and signal.getsignal(signal.SIGALRM) is signal.SIG_DFL):
        yield
        return
    signal.signal(signal.SIGALRM, _raise_in_the_handler)
    signal.setitimer(signal.ITIMER_REAL, min(seconds, MAX_ALARM_SECONDS), REPEAT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)


def _raise_in_the_handler(number: int, frame: FrameType | None) -> None:
    """Raise `TimedOut`, but never in queuety's own code around the handler."""
    if any(each.f_code is calling.call.__code__ for each, _ in traceback.walk_stack(frame)):
        raise TimedOut
