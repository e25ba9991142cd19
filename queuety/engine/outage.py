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

    Threads can share the set `reported`. While one has reported a lost connection, the others
    do not report theirs.
    """

    def __init__(
        self,
        db: Database,
        logger: logging.Logger = worker_logger,
        reported: set["Outage"] | None = None,
    ) -> None:
        self._db = db
        self._reported = set() if reported is None else reported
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
            if not self._db.is_transient(error):
                self._logged = True
                self._logger.error(
                    "The worker cannot do its work, and keeps trying.", exc_info=error
                )
            elif routine or not self._reported:
                self._logged = True
                if not routine:
                    self._reported.add(self)
                cause = one_line(describe(error), 2000)
                self._logger.warning("Waiting for the database: %s", cause)
        doublings = 0 if routine else min(self._failures, 10)
        return min(0.01 * 2.0**doublings, MAX_WAIT) * random.uniform(0.5, 1)

    def end(self) -> None:
        self._reported.discard(self)
        if self._logged:
            self._logger.info("The database is back after %.1f s.", time.monotonic() - self._since)
        self._failures, self._logged = 0, False
