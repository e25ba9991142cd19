"""Waiting for the database to come back."""

import logging
import random
import time

from queuety.db import Database
from queuety.jobs.lifecycle import describe
from queuety.text import one_line

MAX_WAIT = 1.0
#: Contention is routine, so it is logged only when it goes on for this many seconds.
MAX_SILENT_CONTENTION = 10.0

worker_logger = logging.getLogger("queuety.worker")


class Outage:
    """Logs once for each outage, and paces the attempts to reconnect.

    Threads that pass the same set as `waiting` log an outage once between them.
    """

    def __init__(
        self,
        db: Database,
        logger: logging.Logger = worker_logger,
        waiting: set["Outage"] | None = None,
    ) -> None:
        self._db = db
        self._waiting = set() if waiting is None else waiting
        self._logger = logger
        self._since = 0.0
        self._failures = 0
        self._logged = False

    def note_failure(self, error: Exception) -> float:
        """Note an error, and return the seconds to wait before trying again."""
        now = time.monotonic()
        if not self._failures:
            self._since = now
        self._failures += 1
        routine = self._db.is_contention(error)
        if not routine:
            self._db.disconnect()
        if not self._logged and (not routine or now - self._since > MAX_SILENT_CONTENTION):
            self._logged = True
            if self._db.is_transient(error):
                is_news = routine or not self._waiting
                if not routine:
                    self._waiting.add(self)
                if is_news:
                    cause = one_line(describe(error), 2000)
                    self._logger.warning("Waiting for the database: %s", cause)
            else:
                self._logger.error(
                    "The worker cannot do its work, and keeps trying.", exc_info=error
                )
        doublings = 0 if routine else min(self._failures, 10)
        return min(0.01 * 2.0**doublings, MAX_WAIT) * random.uniform(0.5, 1)

    def end(self) -> None:
        self._waiting.discard(self)
        if self._logged and not self._waiting:
            self._logger.info("The database is back after %.1f s.", time.monotonic() - self._since)
        self._failures, self._logged = 0, False
