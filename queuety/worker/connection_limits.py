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
        self._has_no_room = False

    @property
    def is_full(self) -> bool:
        """Whether one more thread would have to wait for a connection, as far as is known."""
        return self._has_no_room and len(self.holders) >= self._allowed

    def look_ahead(self, connection: BaseDatabaseWrapper) -> None:
        """Use a holder's open connection to learn whether there is room for one more.

        A job that is claimed for a new thread could otherwise wait behind long handlers, while
        other workers have nothing to do.
        """
        if len(self.holders) >= self._allowed and (now := time.monotonic()) >= self._ask_from:
            self._has_no_room = self._fills_pool(connection) or not _has_room(connection)
            self._ask_from = now + ANSWER_SECONDS if self._has_no_room else now

    def _fills_pool(self, connection: BaseDatabaseWrapper) -> bool:
        pool = getattr(connection, "pool", None)
        return bool(pool and len(self.holders) >= pool.max_size)

    def connect(
        self, connection: BaseDatabaseWrapper, connect: Callable[[], None], *, holds_another: bool
    ) -> None:
        give_up_at = time.monotonic() + MAX_WAIT_WHILE_HOLDING if holds_another else None
        while not self._take_or_ask(connection, give_up_at):
            has_room = False
            try:
                connect()
                if not (has_room := _has_room(connection)):
                    connection.close()
            finally:
                self._note_answer(connection, has_room)
            if has_room:
                self._has_no_room = self._fills_pool(connection)
                return
        connect()
        if len(self.holders) == MIN_THREADS and not getattr(connection, "pool", None):
            self.look_ahead(connection)
        elif self._fills_pool(connection):
            self._has_no_room = True

    def _take_or_ask(self, connection: BaseDatabaseWrapper, give_up_at: float | None) -> bool:
        """Wait. Return True once this thread may connect, or False once it is to ask the server."""
        with self._changed:
            while True:
                now, held = time.monotonic(), len(self.holders)
                allowed = self._allowed if now < self._allowed_until else MIN_THREADS
                if connection in self.holders or held < allowed or now > (give_up_at or now):
                    self.holders.add(connection)
                    return True
                is_refused = now < self._ask_from or self._fills_pool(connection)
                if not (is_refused or self._is_asking):
                    self._is_asking = True
                    return False
                self.waiting += is_refused
                self._changed.wait(ANSWER_SECONDS)
                self.waiting -= is_refused

    def _note_answer(self, connection: BaseDatabaseWrapper, has_room: bool) -> None:
        until = time.monotonic() + ANSWER_SECONDS
        with self._changed:
            self._is_asking, self._has_no_room = False, not has_room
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
    """Return whether the server has plenty of connections to spare."""
    vendor = VENDORS.get(connection.vendor)
    try:
        has_room = bool(vendor and vendor(connection).share_of_connections() <= MAX_SHARE)
        if not connection.autocommit:
            connection.rollback()
    except Error:
        return False  # A server that does not say how full it is may be full.
    return has_room
