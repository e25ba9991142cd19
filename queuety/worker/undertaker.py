"""Kills the children of a dead supervisor that cannot stop themselves, such as one holding the GIL.

This file also runs as a script, with nothing but the standard library.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress


class Undertaker:
    def __init__(self, patience: float) -> None:
        self._patience = patience

    def __enter__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(self._patience)],
            stdin=subprocess.PIPE,
            bufsize=0,
            process_group=0,  # Out of reach of a terminal's Ctrl-C.
        )

    def mind(self, pids: Iterable[int]) -> None:
        """Replaces the processes that it knew of."""
        if self._process.stdin:
            with suppress(OSError):
                self._process.stdin.write(" ".join(map(str, pids)).encode() + b"\n")

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.communicate()


def _exists(pid: int) -> bool:
    with suppress(OSError):
        os.kill(pid, 0)
        return True
    return False


def _main(patience: float) -> None:
    pids: list[int] = []
    for line in sys.stdin:  # It ends when the supervisor does.
        pids = list(map(int, line.split()))
    give_up_at = time.monotonic() + patience
    # Looking often leaves no time for a pid to pass to a stranger.
    while (pids := list(filter(_exists, pids))) and time.monotonic() < give_up_at:
        time.sleep(0.02)
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    _main(float(sys.argv[1]))
