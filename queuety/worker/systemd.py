"""The notification protocol of systemd's `Type=notify`. Elsewhere it does nothing."""

import math
import os
import socket
from contextlib import suppress


def notify(*assignments: str) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
        sender.setblocking(False)
        sender.sendto("\n".join(assignments).encode(), address)


def watchdog_interval() -> float:
    """The seconds between feeds of the watchdog: a third of its patience, or never."""
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    if ours and microseconds.isdecimal() and int(microseconds):
        return int(microseconds) / 3e6
    return math.inf
