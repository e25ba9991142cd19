"""The application's clock, which sets every due time. Tests move it with freezegun."""

# Not `from datetime import datetime`: freezegun does not patch modules whose names start with
# "queue", so the class has to be looked up at each call.
import datetime
import math
import time


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


class Coarse:
    """Reads the clock at most four times a millisecond, so that quick jobs share their times."""

    def __init__(self) -> None:
        self._reading = (-math.inf, now())

    def now(self) -> datetime.datetime:
        stale_at, moment = self._reading
        if (ticks := time.monotonic()) > stale_at:
            self._reading = (ticks + 0.00025, moment := now())
        return moment
