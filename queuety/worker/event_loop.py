"""The event loop that a process's async handlers share."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections

from queuety.jobs.outcomes import Outcome
from queuety.worker.attempt import Unfinished
from queuety.worker.connections import IDLE_SECONDS, HandlerConnections


class EventLoop:
    """Its thread starts with the first async handler.

    Django's async ORM runs on one more thread, so hundreds of steps need only one connection.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._minding: asyncio.Task[None] | None = None
        self._distrusting: asyncio.Task[None] | None = None
        self._connections: HandlerConnections | None = None

    @property
    def is_started(self) -> bool:
        return self._loop is not None

    def start(
        self, unfinished: Unfinished, done: Callable[[Outcome], None], *, own_thread: bool
    ) -> None:
        """With `own_thread`, its sync calls wait for no other handler's."""

        async def finish() -> None:
            done(await (_on_its_own_thread(unfinished) if own_thread else unfinished))

        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_spin, args=[self._loop], daemon=True).start()
        self._loop.call_soon_threadsafe(self._create_task, finish(), context=Context())

    def _create_task(self, work: Coroutine[Any, Any, None]) -> None:
        if self._connections and (self._distrusting is None or self._distrusting.done()):
            # Queued on the ORM's thread ahead of anything that this handler will send there.
            self._distrusting = asyncio.create_task(sync_to_async(self._connections.distrust)())
        if self._minding is None or self._minding.done():
            self._minding = asyncio.create_task(self._close_connections_when_idle())
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _close_connections_when_idle(self) -> None:
        shared = self._connections = await sync_to_async(HandlerConnections)()
        while True:
            await asyncio.sleep(IDLE_SECONDS)
            if not self._tasks:
                await sync_to_async(shared.close)()
                if not self._tasks:
                    return


def _spin(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # A task that a handler spawned can raise these out of the loop itself.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


async def _on_its_own_thread(unfinished: Unfinished) -> Outcome:
    async with ThreadSensitiveContext():
        outcome = await unfinished
        with suppress(Exception):
            await sync_to_async(connections.close_all)()
    return outcome
