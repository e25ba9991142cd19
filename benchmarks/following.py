"""Viewers and waiters under uvicorn, and the cost of a snapshot. README.md has the method.

Usage: DATABASE_URL=<an empty database> python following.py
"""

import asyncio
import os
import random
import resource
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import queuety
from asgiref.sync import sync_to_async

from following_site import CHUNKS, stamp, tick
from project import ROOT, median_milliseconds, set_up_empty_database, worker

VIEWERS = 1000
WAITS = 100


class Site:
    def __init__(self, process: psutil.Process, port: int) -> None:
        self.process, self.port = process, port

    async def open(self, path: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(
            f"GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode()
        )
        if b" 200 " not in (head := await reader.readuntil(b"\r\n\r\n")):
            raise SystemExit(head.decode())
        return reader, writer

    def database_connections(self) -> int:
        sockets = self.process.net_connections("all")
        return sum(s.family != socket.AF_UNIX and s.laddr.port != self.port for s in sockets)

    def seconds_of_cpu(self) -> float:
        return sum(self.process.cpu_times()[:2])


@contextmanager
def serving() -> Iterator[Site]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = ["--factory", "--log-level", "warning", "--fd", str(listener.fileno())]
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "following_site:application", *flags],
            cwd=ROOT,
            env=os.environ,
            pass_fds=[listener.fileno()],
        )
        try:
            yield Site(psutil.Process(server.pid), listener.getsockname()[1])
        finally:
            server.kill()
            server.wait()


def summary(seconds: list[float]) -> str:
    ordered = sorted(1000 * each for each in seconds)
    median, high = statistics.median(ordered), ordered[len(ordered) * 99 // 100 - 1]
    return f"median {median:.0f} ms, 99th percentile {high:.0f} ms, most {ordered[-1]:.0f} ms"


async def wait_for_ends(site: Site) -> list[float]:
    """Return the seconds from the return of each run's last handler to its waiter's response."""
    flow, chance = queuety.workflow("waited").wait_for_signal("go").then(stamp), random.Random(1)
    delays = []
    for _ in range(WAITS):
        run = await flow.adispatch()
        waiting = asyncio.create_task(site.open(f"/end/{run}"))
        await asyncio.sleep(chance.uniform(0.04, 0.06))
        await queuety.asignal(run, "go")
        reader, writer = await waiting
        delays.append(time.monotonic() - float(await reader.read()))
        writer.close()
    return delays


async def view(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> list[float]:
    """Return the seconds from the yield of each chunk to its arrival."""
    found = [(line.split(), time.monotonic()) async for line in reader if line.startswith(b"at ")]
    writer.close()
    if [int(words[2]) for words, _ in found] != list(range(CHUNKS)):
        raise SystemExit("A viewer did not get every chunk once and in order.")
    return [arrived - float(words[1]) for words, arrived in found]


async def measure(site: Site) -> None:
    print(f"A waiter, alone: {summary(await wait_for_ends(site))}")
    flow = queuety.workflow("viewed").wait_for_signal("go").then(tick)
    runs = [await flow.adispatch() for _ in range(VIEWERS)]
    viewers = [asyncio.create_task(view(*await site.open(f"/stream/{run}"))) for run in runs]
    await asyncio.sleep(1)
    before = site.seconds_of_cpu()
    await asyncio.sleep(5)
    share = (site.seconds_of_cpu() - before) / 5
    print(f"{VIEWERS} idle viewers: {share:.0%} of a core, {site.process.num_threads()} threads")
    counts = [site.database_connections()]
    print(f"A waiter, beside them: {summary(await wait_for_ends(site))}")
    for n, run in enumerate(runs):
        await queuety.asignal(run, "go")
        await asyncio.sleep(0.01)
        if n % 200 == 100:
            counts.append(await sync_to_async(site.database_connections)())
    delays = [delay for viewer in viewers for delay in await viewer]
    print(f"{len(delays)} chunks: {summary(delays)}")
    print(f"The server's connections to the database, at {len(counts)} moments: {counts}")


def measure_snapshots() -> None:
    def cost(label: str, run: int) -> None:
        took = median_milliseconds(lambda: queuety.workflow_status(run), 300)
        print(f"workflow_status, {label}: {took:.2f} ms")

    unserved = queuety.workflow("unserved").on_queue("unserved")
    cost("completed", 1)
    cost("ready", unserved.then(stamp).dispatch())
    fan_out = unserved.for_each("items", "following_site.item")
    cost("in a fan-out of 100,000", fan_out.dispatch({"items": [0] * 100_000}))


if __name__ == "__main__":
    set_up_empty_database(__doc__)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8 * VIEWERS), most))
    with worker(), serving() as served:
        asyncio.run(measure(served))
    measure_snapshots()
