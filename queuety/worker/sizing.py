"""Choosing how many threads a process has, when `--threads` does not say."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import psutil

MIN_THREADS = 4
MAX_THREADS = 64
#: Handlers are measured for at least this long before the number changes.
INTERVAL = 0.025
#: Handlers that want less than this share of a core are waiting, so more threads would help.
WAITING = 0.8
#: Handlers that get more than this share are computing. Python gives them only one core.
COMPUTING = 0.9
#: So are handlers that want more than this share on a machine that is too busy to give it.
CROWDED = 1.5
#: The number falls to what is in use once no job has waited for a thread for this long.
QUIET_SECONDS = 1.0
#: How long the number stays down after handlers have run short of connections or processes.
PAUSE_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Load:
    """What a pool's threads are doing."""

    awake: int
    #: The threads that wait for a database connection or a handler process.
    blocked: int
    #: Whether jobs are ready that have no thread.
    has_backlog: bool
    #: Whether the next job has one attempt, and so is claimed only once a thread is free for it.
    needs_free_threads: bool
    busy_seconds: float


class CPUShare(NamedTuple):
    """The share of a core that handlers have had, and the share that they would have liked."""

    used: float
    wanted: float


def next_limit(limit: int, load: Load, cpu: CPUShare, is_quiet: bool) -> int:
    """Return how many threads may be awake."""
    if load.blocked:
        limit = min(limit, load.awake - load.blocked)
    elif is_quiet:
        limit = min(limit, load.awake)
    elif cpu.used > COMPUTING or cpu.wanted > CROWDED:
        limit = limit * 3 // 4
    elif cpu.wanted < WAITING and load.has_backlog:
        limit *= 2
    return max(MIN_THREADS, min(limit, MAX_THREADS))


class Sizer:
    """Measures handlers from the poller's thread, and keeps `limit` up to date."""

    def __init__(self) -> None:
        self.limit = MIN_THREADS
        self.due_at = 0.0
        self._backlog_at = self._grow_from = 0.0
        self._schedule: int | None = None
        with suppress(OSError):  # Only Linux has it.
            self._schedule = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._last = self._read_clocks(0)

    def update(self, load: Load, *, may_grow: bool) -> None:
        now = time.monotonic()
        if load.has_backlog:
            self._backlog_at = now
        if load.blocked:
            self._grow_from = now + PAUSE_SECONDS
        self.due_at = now + INTERVAL
        is_quiet = now > self._backlog_at + QUIET_SECONDS
        wanted = next_limit(self.limit, load, self._cpu_share(load), is_quiet)
        # A handler that waits for a program of its own may well be computing in that program.
        if wanted > MIN_THREADS and _has_children():
            wanted, self._grow_from = MIN_THREADS, now + PAUSE_SECONDS
        if wanted < self.limit or (may_grow and now >= self._grow_from):
            self.limit = wanted

    def _cpu_share(self, load: Load) -> CPUShare:
        """Measure handlers since the last call."""
        before, self._last = self._last, self._read_clocks(load.busy_seconds)
        passed, busy, process, poller, queued = (
            new - old for new, old in zip(self._last, before, strict=True)
        )
        seconds = passed if load.needs_free_threads else busy
        used = (process - poller) / seconds if seconds else WAITING
        # On a busy machine a thread wants more time than it gets. The poller shows how much more.
        return CPUShare(used, used * (1 + queued / max(poller, 1e-6)))

    def _read_clocks(self, busy_seconds: float) -> tuple[float, ...]:
        queued = int(os.pread(self._schedule, 100, 0).split()[1]) / 1e9 if self._schedule else 0
        return time.monotonic(), busy_seconds, time.process_time(), time.thread_time(), queued


def _has_children() -> bool:
    if not hasattr(os, "waitid"):  # macOS has it from Python 3.13.
        return bool(psutil.Process().children())  # This reads every process of the machine.
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
