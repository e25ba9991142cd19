"""What a worker says about its work."""

import logging
from contextlib import suppress

from queuety.jobs.outcomes import TRACEBACK_LENGTH, Ending, Outcome
from queuety.text import printable
from queuety.worker.attempt import log_fields

#: Past this many jobs in one period, a busy worker gives a total instead.
MOST_LINES = 20
PERIOD = 5.0

logger = logging.getLogger("queuety.jobs")


class _TerminalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), TRACEBACK_LENGTH)


def speak_up(verbosity: int) -> None:
    """Log to stderr, unless the project has set logging up for itself."""
    root = logging.getLogger("queuety")
    if not root.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(
            _TerminalFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
        )
        root.addHandler(handler)
        root.setLevel({0: logging.WARNING, 1: logging.INFO}.get(verbosity, logging.DEBUG))


class Progress:
    """Reports successes. Failures are logged where they happen."""

    def __init__(self) -> None:
        self._period_ends = 0.0
        self._count = 0

    def note(self, outcomes: list[Outcome], now: float) -> None:
        with suppress(Exception):  # A project's broken log filter must not stop the work.
            self._note(outcomes, now)

    def _note(self, outcomes: list[Outcome], now: float) -> None:
        if now >= self._period_ends:
            if self._count > MOST_LINES:
                logger.info("%s more jobs succeeded.", f"{self._count - MOST_LINES:,}")
            self._period_ends, self._count = now + PERIOD, 0
        if not outcomes or not logger.isEnabledFor(logging.INFO):
            return
        successes = [outcome for outcome in outcomes if outcome.ending is Ending.SUCCEEDED]
        for outcome in successes[: max(0, MOST_LINES - self._count)]:
            logger.info("%s succeeded.", outcome.job.label, extra=log_fields(outcome.job))
        self._count += len(successes)
