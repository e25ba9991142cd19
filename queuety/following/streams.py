"""Following what a workflow's generator steps yield."""

import math
import time
from collections import deque
from collections.abc import AsyncIterator, Generator, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from asgiref.sync import sync_to_async

from queuety import codec
from queuety.db import Database, chunks, database
from queuety.db.chunks import Cursor, Page, StoredChunk
from queuety.exceptions import InvalidValue
from queuety.following import callers, watcher
from queuety.following.watches import StreamWatch
from queuety.text import brief
from queuety.validation import as_id, no_workflow, valid_flag


@dataclass(frozen=True, slots=True)
class StreamChunk:
    """A chunk with its origin, as a stream gives it with `detailed=True`."""

    index: int
    """Its place in the stream, from 1. Pass it as `after` to continue from here."""
    step: str
    """The name of the step that yielded it."""
    job_id: int
    """The job that yielded it. Each visit to a step, and each branch or item, has its own job."""
    attempt: int
    """The attempt of that job, from 1. It rises whenever the handler starts again."""
    value: Any
    """What the handler yielded."""


def stream(
    id: int, after: int = 0, *, follow: bool = True, detailed: bool = False
) -> Iterator[Any]:
    """Yield each chunk but the first `after`, as it comes, until the workflow has ended.

    With `follow=False`, yield only the chunks so far. With `detailed=True`, yield a `StreamChunk`
    in place of each value. An unknown id raises WorkflowNotFound from this call, so that a view
    can answer 404. A stream that has to wait inside a transaction raises InvalidContext.

    In the simulator, following runs the work that is due, and ends when no more is.
    """
    reader = _Reader(id, after, follow, detailed)
    reader.read(db := database())

    def each_chunk() -> Iterator[Any]:
        while reader.unread or not reader.is_done:
            if reader.unread:
                yield reader.pop()
            elif not reader.is_caught_up:
                reader.read(database(db.alias))
            elif not reader.go_on_without_watcher(database(db.alias)):
                reader.take(watcher.answer(db.alias, reader.watch()))

    return each_chunk()


def astream(
    id: int, after: int = 0, *, follow: bool = True, detailed: bool = False
) -> "AsyncStream":
    """Return the chunks of `stream` as an async iterator, which needs no connection of its own.

    In a view, write `chunks = await astream(id)`. An unknown id then raises WorkflowNotFound
    before the response starts. Without the `await`, it raises when the first chunk is asked for.
    """
    return AsyncStream(_Reader(id, after, follow, detailed))


class AsyncStream(AsyncIterator[Any]):
    """An async iterator of chunks. Awaiting it makes the first read, and gives the same object."""

    def __init__(self, reader: "_Reader") -> None:
        self._reader = reader
        self._alias: str | None = None
        #: Whether the caller's thread has been found fit to leave all further reads to the watcher.
        self._uses_watcher = False

    def __await__(self) -> Generator[Any, None, Self]:
        return self._open().__await__()

    async def _open(self) -> Self:
        if not self._reader.has_read:
            await self._read()
        return self

    async def __anext__(self) -> Any:
        while not self._reader.unread:
            if self._reader.is_done:
                raise StopAsyncIteration
            await self._read()
        return self._reader.pop()

    async def aclose(self) -> None:
        """End the iteration. A stream holds nothing between chunks, so this is never required."""
        self._reader.unread.clear()
        self._reader.is_done = True

    async def _read(self) -> None:
        if self._uses_watcher or not await sync_to_async(self._read_without_watcher)():
            self._reader.take(await watcher.aanswer(self._alias or "", self._reader.watch()))

    def _read_without_watcher(self) -> bool:
        """Read on the caller's connection if that is necessary, and return whether it was."""
        reader, db = self._reader, database(self._alias)
        self._alias = db.alias
        callers.close_connections_of_request()
        if reader.is_caught_up:
            self._uses_watcher = not reader.go_on_without_watcher(db)
            return not self._uses_watcher
        if is_necessary := callers.must_read_itself(db):
            reader.read(db)
        return is_necessary


class _Reader:
    """One caller's place in a stream."""

    def __init__(self, id: object, after: object, follow: bool, detailed: bool) -> None:
        position = 0 if after in (0, "0") else as_id(after)
        if position is None:
            raise InvalidValue(f"after must be a number of chunks, not {brief(after)}.")
        self._follow = valid_flag(follow, "follow")
        self._detailed = valid_flag(detailed, "detailed")
        self._given_id, self._cursor = id, Cursor(as_id(id) or 0, position)
        #: The position at which a stream that does not follow ends.
        self._stop_at = math.inf
        self.unread = deque[StoredChunk]()
        self.has_read = self.is_caught_up = self.is_done = False

    def pop(self) -> Any:
        chunk = self.unread.popleft()
        value = codec.decode(chunk.encoded_value)
        if self._detailed:
            return StreamChunk(chunk.position, chunk.step, chunk.job_id, chunk.attempt, value)
        return value

    def read(self, db: Database) -> None:
        [(_, page)] = chunks.pages(db, [self._cursor])
        if page is None:
            raise no_workflow(self._given_id)
        self.take(page)

    def take(self, page: Page) -> None:
        if not (self._follow or self.has_read):
            self._stop_at = page.last_position
        position = self._cursor.position + len(page.chunks)
        self._cursor = Cursor(self._cursor.workflow_id, position)
        self.unread += page.chunks
        self.has_read, self.is_caught_up = True, position >= page.last_position
        self.is_done = position >= self._stop_at or (self.is_caught_up and page.has_ended)

    def watch(self) -> StreamWatch:
        """Return the request for the next page. It is answered at once unless it has to wait."""
        if not self._cursor.workflow_id:
            raise no_workflow(self._given_id)
        now = time.monotonic()
        poll_at = watcher.next_poll(StreamWatch.INTERVAL, now) if self.is_caught_up else now
        answer_at = math.inf if self.has_read else now
        return StreamWatch(cursor=self._cursor, poll_at=poll_at, answer_at=answer_at)

    def go_on_without_watcher(self, db: Database) -> bool:
        """Return False if a reader that has caught up must wait for the watcher.

        In a test no worker will add chunks, so the stream ends when the simulator adds none.
        """
        callers.refuse_own_workflow(self._cursor.workflow_id)
        callers.refuse_transaction(db)
        if not callers.must_read_itself(db):
            return False
        if callers.simulate:
            callers.simulate(lambda: True, timedelta(0))
        self.read(db)
        self.is_done |= not self.unread
        return True
