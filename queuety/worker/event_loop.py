"""The event loop that a process's async handlers share."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

from asgiref.sync import sync_to_async
from django.db import close_old_connections

from queuety.jobs.outcomes import Outcome
from queuety.worker.attempt import Unfinished

TIDY_INTERVAL = 1.0


class EventLoop:
    """Its thread starts with the first async handler."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._tidying: asyncio.Task[None] | None = None

    def start(self, unfinished: Unfinished, done: Callable[[Outcome], None]) -> None:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._spin, args=[self._loop], daemon=True).start()
        self._loop.call_soon_threadsafe(self._create_task, unfinished, done, context=Context())

    def _spin(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            # A task that a handler spawned can raise these out of the loop itself.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    def _create_task(self, unfinished: Unfinished, done: Callable[[Outcome], None]) -> None:
        async def finish() -> None:
            done(await unfinished)

        task = asyncio.create_task(finish())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._tidying is None or self._tidying.done():
            self._tidying = asyncio.create_task(self._tidy())

    async def _tidy(self) -> None:
        """Django's async ORM shares one thread, whose connection must not go stale."""
        while self._tasks:
            await asyncio.sleep(TIDY_INTERVAL)
            await sync_to_async(close_old_connections)()
