"""Showing that a worker is alive: by systemd's `Type=notify` protocol, and by a health file."""

import logging
import math
import os
import socket
from contextlib import suppress
from pathlib import Path

#: The most seconds between two touches of a healthy worker's file.
TOUCH_INTERVAL = 1.0

logger = logging.getLogger("queuety.worker")


def notify(*assignments: str) -> bool:
    """Send assignments to systemd. Return False if it has no room, as may happen during a boot."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return True
    if address.startswith("@"):
        address = "\0" + address[1:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
        try:
            sender.sendto("\n".join(assignments).encode(), socket.MSG_DONTWAIT, address)
        except BlockingIOError:
            return False
    return True


def hide() -> None:
    """Remove systemd's variables from a child, so that its handlers' programs do not use them."""
    for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"):
        os.environ.pop(name, None)


class Watchdog:
    def __init__(self, health_file: Path | None) -> None:
        self._health_file = health_file
        self._touch_has_failed = False
        ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        given = os.environ.get("WATCHDOG_USEC", "")
        self._timeout = int(given) / 1e6 if ours and given.isdecimal() else 0
        #: The seconds between feeds. It is infinite if nothing watches this worker.
        self.interval = min(
            self._timeout / 3 or math.inf, TOUCH_INTERVAL if health_file else math.inf
        )

    def feed(self) -> None:
        """Tell systemd, and touch the file. A failure of that is logged once until it ends."""
        if self._timeout:
            notify("WATCHDOG=1")
        if path := self._health_file:
            try:
                path.touch()
                self._touch_has_failed = False
            except OSError as error:
                if not self._touch_has_failed:
                    logger.error("Cannot touch the health file %s: %s.", path, error.strerror)
                self._touch_has_failed = True
