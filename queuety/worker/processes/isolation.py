"""Running claims in handler processes, from the side of the process that made the claims."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress

from queuety import clock
from queuety.engine.recovery import ProcessExit
from queuety.jobs.context import Claim, Stage
from queuety.jobs.lifecycle import Outcome
from queuety.worker.processes import messages
from queuety.worker.processes.handler_process import WATCH_INTERVAL
from queuety.worker.processes.ipc import Link
from queuety.worker.running import reporting

#: A handler process that has had no job for this long exits.
IDLE_SECONDS = 30.0
#: Returns None while a handler process lives, and raises OSError if it could not be started. Its
#: argument says whether the exit is expected, in which case it waits a little.
Exit = Callable[[bool], ProcessExit | None]


class HandlerProcesses:
    """Starts handler processes as they are needed, and keeps the idle ones. Any thread may call."""

    def __init__(self, start: Callable[[Link], Exit]) -> None:
        """`start` starts a handler process that takes claims from the given link."""
        self._start = start
        #: A stack: the last process used is reused first, so that spare processes time out.
        self._idle: deque[tuple[float, Link, Exit]] = deque()

    def run(self, claim: Claim, on_async: Callable[[], None] = lambda: None) -> Outcome:
        """Run a claim, and wait for its outcome. `on_async` is called if its handler is async."""
        link, is_reusable = None, False
        try:
            link, exit = self._take()
            claim.stage[0] = Stage.CALLED  # This process cannot see any later stage.
            given = claim.job, claim.state, claim.deadline_at, claim.start_by, claim.is_probe
            link.send(messages.Run(*given, clock.offset))
            outcome, is_reusable = _wait(claim, link, exit, on_async)
        except OSError as error:
            reason = f"No process could be started for it: {error}"
            outcome = reporting.postponed(claim.job, "could not start", reason)
        if link and is_reusable:
            self._idle.append((time.monotonic(), link, exit))
        elif link:
            link.close()
        return outcome

    def _take(self) -> tuple[Link, Exit]:
        # A process that was forked in an `except` block would chain that exception to its own.
        with suppress(IndexError):
            return self._idle.pop()[1:]
        link, theirs = Link.pair()
        with closing(theirs):
            return link, self._start(theirs)

    def close_idle(self, seconds: float = IDLE_SECONDS) -> None:
        """End the processes that have been idle for this long."""
        with suppress(IndexError):
            while self._idle[0][0] <= time.monotonic() - seconds:
                self._idle.popleft()[1].close()


def _wait(
    claim: Claim, link: Link, exit: Exit, on_async: Callable[[], None]
) -> tuple[Outcome, bool]:
    """Return the outcome of a claim that has been sent, and whether its process takes another."""
    process_exit = timed_out = sent = None
    while True:
        for message in (received := link.receive(0 if process_exit else WATCH_INTERVAL)):
            match message:
                case messages.Ended(values, is_last):
                    if not (outcome := Outcome(claim.job, *values)).timed_out or not is_last:
                        return outcome, not is_last
                    timed_out = outcome  # It counts only once the handler's process is gone.
                case messages.ProgressMade(report):
                    claim.progress = report
                case messages.Notice.AWAITING:
                    on_async()
        if process_exit:
            if not timed_out and (outcome := process_exit.outcome_of(claim.job)).error:
                reporting.warn(claim.job, "was stopped", outcome.error)
            return timed_out or outcome, False
        process_exit = exit(link.has_ended)
        if not received:
            if claim.refresh:
                claim.refresh(claim)
            changed = messages.ClaimChanged(claim.unwanted, claim.stopping, claim.deadline_at)
            if changed != sent:
                link.send(sent := changed)
