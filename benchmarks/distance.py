"""A proxy that makes a local server seem to be across a network."""

import asyncio
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import uvloop

DELAY = 0.001
#: These settings make every commit on PostgreSQL wait as long as a request does.
SLOW_COMMITS = {"commit_delay": round(DELAY * 10**6), "commit_siblings": 0}
_PORTS = {"postgres": 5432, "postgresql": 5432, "mysql": 3306, "redis": 6379}


class Relay(asyncio.Protocol):
    """Passes on what one end of a connection sends, after a delay."""

    def __init__(self, delay: float) -> None:
        self.delay = delay
        self.other: Any = None
        self.held: list[bytes] = []

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.held.append(data)
        if not self.delay:
            self.flush()
        elif len(self.held) == 1:  # The rest of a long request shares the delay of its start.
            asyncio.get_running_loop().call_later(self.delay, self.flush)

    def flush(self) -> None:
        if self.other and not self.other.is_closing():
            self.other.writelines(self.held)
            self.held = []

    def connection_lost(self, error: Exception | None) -> None:
        if self.other:
            self.other.close()


async def _serve(listener: socket.socket, host: str, port: int) -> None:
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    while True:
        accepted, _ = await loop.sock_accept(listener)
        to_server, answers = await loop.create_connection(lambda: Relay(0), host, port)
        requests = Relay(DELAY)
        requests.other = to_server
        answers.other, _ = await loop.connect_accepted_socket(lambda r=requests: r, accepted)
        answers.flush()


def _run(listener: socket.socket, host: str, port: int) -> None:
    uvloop.run(_serve(listener, host, port))


@contextmanager
def delayed(url: str) -> Iterator[str]:
    """Yield an address at which the same server gets each request a millisecond later."""
    parts = urlsplit(url)
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        server = parts.hostname, parts.port or _PORTS[parts.scheme]
        proxy = multiprocessing.get_context("spawn").Process(target=_run, args=(listener, *server))
        proxy.start()
        login, at, _ = parts.netloc.rpartition("@")
        try:
            yield parts._replace(
                netloc=f"{login}{at}127.0.0.1:{listener.getsockname()[1]}"
            ).geturl()
        finally:
            proxy.kill()
            proxy.join()
