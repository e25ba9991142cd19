"""Keeps the threads that a process adds by itself from using up a server's connections."""

import threading
import time
from collections.abc import Callable

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from queuety.db import VENDORS
from queuety.worker.sizing import MIN_THREADS

#: This is under a half, since several processes may each be opening one more.
MAX_SHARE = 0.45
#: How long the server's answer is taken to hold.
ANSWER_SECONDS = 1.0
#: A handler that has one database's connection waits at most this long for another's, or two
#: such handlers could wait for each other.
MAX_WAIT_WHILE_HOLDING = 60.0


class ConnectionLimit:
    """Decides which of a pool's threads may be connected to one database.

    The first few always may. Another keeps its new connection only if the server then has plenty
    to spare. Otherwise it waits until a thread of this process gives one up.
    """

    def __init__(self) -> None:
        self.holders: set[BaseDatabaseWrapper] = set()
        self.waiting = 0
        self._changed = threading.Condition()
        self._is_asking = False
        #: How many the server last had room for, and until when that counts.
        self._allowed, self._allowed_until = MIN_THREADS, 0.0
        self._ask_from = 0.0

    def connect(
        self, connection: BaseDatabaseWrapper, connect: Callable[[], None], *, holds_another: bool
    ) -> None:
        give_up_at = time.monotonic() + MAX_WAIT_WHILE_HOLDING if holds_another else None
        while not self._take_or_ask(connection, give_up_at):
            has_room = False
            try:
                connect()
                has_room = _has_room(connection)
            finally:
                self._note_answer(connection, has_room)
            if has_room:
                return
        connect()

    def _take_or_ask(self, connection: BaseDatabaseWrapper, give_up_at: float | None) -> bool:
        """Wait. Return True once this thread may connect, or False once it is to ask the server."""
        pool = getattr(connection, "pool", None)
        with self._changed:
            while True:
                now, held = time.monotonic(), len(self.holders)
                allowed = self._allowed if now < self._allowed_until else MIN_THREADS
                if connection in self.holders or held < allowed or now > (give_up_at or now):
                    self.holders.add(connection)
                    return True
                is_refused = now < self._ask_from or bool(pool and held >= pool.max_size)
                if not (is_refused or self._is_asking):
                    self._is_asking = True
                    return False
                self.waiting += is_refused
                self._changed.wait(ANSWER_SECONDS)
                self.waiting -= is_refused

    def _note_answer(self, connection: BaseDatabaseWrapper, has_room: bool) -> None:
        until = time.monotonic() + ANSWER_SECONDS
        with self._changed:
            self._is_asking = False
            if has_room:
                self.holders.add(connection)
            else:
                self._ask_from = until
            self._allowed, self._allowed_until = max(MIN_THREADS, len(self.holders)), until
            self._changed.notify_all()

    def release(self, connection: BaseDatabaseWrapper) -> None:
        if connection in self.holders:
            with self._changed:
                self.holders.remove(connection)
                self._changed.notify()


def _has_room(connection: BaseDatabaseWrapper) -> bool:
    """Return whether a new connection may be kept. If not, close it."""
    vendor = VENDORS.get(connection.vendor)
    try:
        if vendor and vendor(connection).share_of_connections() <= MAX_SHARE:
            if not connection.autocommit:
                connection.rollback()
            return True
    except Error:
        pass  # A server that does not say how full it is may be full.
    connection.close()
    return False
