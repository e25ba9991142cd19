"""The thread that polls for all the waiters and viewers of a process, on one connection.

It polls, and is not notified, so that workers do nothing for it and a pooler makes no difference.
"""

import asyncio
import logging
import math
import os
import threading
import time
from concurrent.futures import wait
from typing import Any, TypeVar

from django.db import OperationalError

from queuety.db import Database, database, dedicated_database
from queuety.engine.outage import Outage
from queuety.following import watches
from queuety.following.watches import Watch

T = TypeVar("T")

#: The thread closes its connection and ends when nobody has waited for this many seconds.
IDLE_SECONDS = 2.0
#: A caller gives up if an answer is this many seconds late, as when the database hangs.
MAX_LATENESS = 10.0

logger = logging.getLogger("queuety.following")


class Watcher:
    """Answers the watches on one database. Its thread runs only while there are any."""

    def __init__(self, alias: str) -> None:
        self._alias = alias
        self._changed = threading.Condition()
        self._watches: list[Watch[Any]] = []
        self._thread: threading.Thread | None = None
        #: When the thread will next look at the watches without being woken.
        self._wake_at = math.inf
        self._idle_until = math.inf
        #: It is kept here so that a forked child never closes its copy of the connection.
        self._db: Database | None = None

    def add(self, watch: Watch[Any]) -> None:
        with self._changed:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="queuety-watcher", daemon=True)
                thread.start()
                self._thread = thread
            self._watches.append(watch)
            self._idle_until = math.inf
            if watch.poll_at < self._wake_at:
                self._changed.notify()

    def stop_if_idle(self) -> None:
        """End the thread and close its connection now, unless somebody is waiting."""
        with self._changed:
            if not (thread := self._thread) or not all(w.answer.done() for w in self._watches):
                return
            self._idle_until = -math.inf
            self._changed.notify()
        thread.join(1)

    def _run(self) -> None:
        try:
            self._poll_until_idle()
        except BaseException as error:  # Nobody may be left waiting for a thread that has ended.
            with self._changed:
                abandoned, self._watches, self._thread = self._watches, [], None
            _fail(abandoned, error)

    def _poll_until_idle(self) -> None:
        ordinary = database(self._alias)
        self._db = db = dedicated_database(self._alias)
        outage, has_just_failed = Outage(db, logger), False
        try:
            while due := self._wait_for_due():
                try:
                    _poll(db, due)
                except Exception as error:
                    if not db.is_transient(error):
                        db.disconnect()
                        _fail(due, error)
                        continue
                    # A first error may only mean that the server has dropped the connection.
                    if has_just_failed:
                        _fail([w for w in due if w.answer_at <= time.monotonic()], error)
                    has_just_failed = True
                    time.sleep(outage.note_failure(error))
                    # The project may have changed DATABASES, for example to rotate a password.
                    db.connection.settings_dict = ordinary.dedicated_settings()
                else:
                    has_just_failed = False
                    outage.end()
        finally:
            db.disconnect()

    def _wait_for_due(self) -> list[Watch[Any]]:
        """Return the watches that are due, once there are any, or none if the thread must end."""
        with self._changed:
            while True:
                now = time.monotonic()
                self._watches = [watch for watch in self._watches if not watch.answer.done()]
                if due := [watch for watch in self._watches if watch.poll_at <= now]:
                    return due
                if not self._watches:
                    self._idle_until = min(self._idle_until, now + IDLE_SECONDS)
                    if self._idle_until <= now:
                        self._thread = None
                        return []
                self._wake_at = min((w.poll_at for w in self._watches), default=self._idle_until)
                self._changed.wait(self._wake_at - now)


def _poll(db: Database, due: list[Watch[Any]]) -> None:
    began = time.thread_time()
    postponed = set(watches.answer(db, due))
    # It rests for as long as it has computed, so that any number of watches leave the GIL free.
    rested_at = time.monotonic() + (time.thread_time() - began)
    for watch in due:
        if watch not in postponed:
            watch.poll_at = min(next_poll(watch.INTERVAL, rested_at), watch.answer_at)


def _fail(failed: list[Watch[Any]], error: BaseException) -> None:
    for watch in failed:
        watch.fail(error)


def next_poll(interval: float, after: float) -> float:
    """Return the next multiple of an interval, so that all watches of a kind share one poll."""
    return (after // interval + 1) * interval


def answer(alias: str, watch: Watch[T]) -> T:
    """Block until the watch has been answered."""
    _watcher(alias).add(watch)
    try:
        if not wait([watch.answer], _seconds_left(watch)).done:
            raise _no_answer()
        return watch.answer.result()
    finally:
        watch.answer.cancel()


async def aanswer(alias: str, watch: Watch[T]) -> T:
    """Wait until the watch has been answered. If the task is cancelled, so is the watch."""
    _watcher(alias).add(watch)
    try:
        async with asyncio.timeout(_seconds_left(watch)):
            return await asyncio.wrap_future(watch.answer)
    except TimeoutError:
        raise _no_answer() from None
    finally:
        watch.answer.cancel()


def _seconds_left(watch: Watch[Any]) -> float | None:
    if watch.answer_at == math.inf:
        return None
    return watch.answer_at + MAX_LATENESS - time.monotonic()


def _no_answer() -> OperationalError:
    return OperationalError(f"The database has not answered queuety for {MAX_LATENESS:g} s.")


_watchers: dict[str, Watcher] = {}
#: What a fork copied from the parent. Closing any of it would close the parent's connection.
_inherited: list[Watcher] = []


def _watcher(alias: str) -> Watcher:
    return _watchers.get(alias) or _watchers.setdefault(alias, Watcher(alias))


def stop_idle_watchers() -> None:
    for watcher in list(_watchers.values()):
        watcher.stop_if_idle()


def _forget_inherited() -> None:
    _inherited.extend(_watchers.values())
    _watchers.clear()


if hasattr(os, "register_at_fork"):
    # A fork copies no thread, and a child that inherits an open SQLite file misjudges its locks.
    os.register_at_fork(before=stop_idle_watchers, after_in_child=_forget_inherited)
