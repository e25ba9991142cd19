import socket
from contextlib import suppress


class Doorbell:
    """Wakes a thread that waits on descriptors. Any thread or signal handler may ring it."""

    def __init__(self) -> None:
        self._bell, self._button = socket.socketpair()
        self._bell.setblocking(False)
        self._button.setblocking(False)

    def fileno(self) -> int:
        return self._bell.fileno()

    def ring(self) -> None:
        with suppress(OSError):  # It is ringing already, or nobody is left to hear it.
            self._button.send(b".")

    def silence(self) -> None:
        with suppress(BlockingIOError):
            self._bell.recv(4096)

    def close(self) -> None:
        self._bell.close()
        self._button.close()
