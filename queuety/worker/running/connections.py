"""Keeps what one handler does to its database connections from reaching another handler."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from django.db import Error, connections

from queuety import undocumented
from queuety.jobs.lifecycle import Ending, Outcome
from queuety.worker.running import open_connections
from queuety.worker.running.session import Session, copy_settings, is_tracked

#: A thread that is idle this long closes its connections, before a server or firewall does.
IDLE_SECONDS = 1.0
#: After and before a job that is slower than this, a reset is sent at once. It could otherwise
#: wait long for a statement to travel with, while the session keeps a lock that a job has left.
QUICK_SECONDS = 0.1
#: A pause between jobs that is shorter than this only waits for a work cycle, so it is no idleness.
BUSY_SECONDS = 0.01
LEFT_OPEN = "The handler left a transaction open, so its writes were rolled back"

_this_thread = threading.local()


class HandlerConnections:
    """The connections of one thread that runs handlers."""

    def __init__(self, own: list[Session], *, returns_to_pools: bool) -> None:
        self._sessions = own
        self._returns_to_pools = returns_to_pools
        self._callers_loop = undocumented.running_loop()
        #: The last handler, when it began and ended, and the handlers whose last jobs were quick.
        self._handler, self._began, self._ended = "", 0.0, 0.0
        self._quick: set[str] = set()
        _this_thread.connections = self

    @classmethod
    def for_this_thread(cls) -> "HandlerConnections":
        """Give this thread new connections, each with its own copy of the settings."""
        made = []
        for alias in connections:
            connection = connections[alias] = connections.create_connection(alias)
            address = open_connections.addresses.get(alias, {})
            connection.settings_dict = copy_settings(connection.settings_dict | address)
            made.append(Session(connection, address))
            made[-1].track()
        return cls(made, returns_to_pools=True)

    @classmethod
    @contextmanager
    def borrowed(cls) -> Iterator["HandlerConnections"]:
        """Lend the caller's connections to one handler.

        If a test has a transaction open, a database error in the handler does not break it.
        """
        borrowed = [Session(connection) for connection in connections.all()]
        savepoints = [(s.connection, s.connection.savepoint()) for s in borrowed if s.depth]
        outer = getattr(_this_thread, "connections", None)
        for session in borrowed:
            connection = session.connection
            is_open = connection.connection is not None
            in_transaction = session.depth or (is_open and not connection.autocommit)
            if not (in_transaction or is_tracked(connection)):
                session.track()
                if is_open and not session.reset:  # A reset must have seen the set-up.
                    session.close()
                    with suppress(Error):
                        connection.ensure_connection()
        try:
            yield cls(borrowed, returns_to_pools=False)
        finally:
            _this_thread.connections = outer
            for session in borrowed:
                session.untrack()
            for connection, savepoint in savepoints:
                try:
                    connection.savepoint_commit(savepoint or "")
                except Error:
                    connection.needs_rollback = False
                    connection.savepoint_rollback(savepoint or "")

    def begin(self, handler: str) -> None:
        """Note that a handler, or one of its sync calls, is about to run."""
        self._handler, self._began = handler, time.monotonic()
        for session in self._sessions:
            session.used_at = self._began
            if handler not in self._quick:
                session.flush()

    def clean_up(self) -> bool:
        """Clean up after a handler of any kind. Return whether it had left a transaction open."""
        if undocumented.running_loop() is not self._callers_loop:
            # Playwright's sync API leaves its loop running, and Django then refuses to query.
            undocumented.set_running_loop(self._callers_loop)
        left_open = False
        for session in self._sessions:
            connections[session.connection.alias] = session.connection  # A handler may assign.
            left_open |= session.clean_up(self._returns_to_pools)
        self._ended = time.monotonic()
        if self._ended < self._began + QUICK_SECONDS:
            self._quick.add(self._handler)
        else:
            self._quick.discard(self._handler)
            self.flush()
        open_connections.clean_up_untracked(closes_own=True)
        return left_open

    def flush(self) -> None:
        """Finish the resets that are waiting for a statement, because none may come soon."""
        for session in self._sessions:
            session.flush()

    def are_shareable(self) -> bool:
        return all(session.is_shareable() for session in self._sessions)

    def check_before_next_use(self) -> None:
        """Have Django test connections that have been idle, which the server may have dropped."""
        if time.monotonic() < self._ended + BUSY_SECONDS:
            return
        for session in self._sessions:
            open_connections.check_before_next_use(session.connection)
        open_connections.clean_up_untracked(closes_own=False)

    def close(self) -> None:
        for session in self._sessions:
            session.close()


def begin_job(handler: str) -> None:
    """Tell this thread's connections that a handler is about to run."""
    if own := getattr(_this_thread, "connections", None):
        own.begin(handler)


def failed_if_left_open(outcome: Outcome, left_open: bool) -> Outcome:
    """Turn a success into a failure if its writes had to be rolled back."""
    if left_open and outcome.ending is Ending.SUCCEEDED:
        outcome.ending, outcome.error = Ending.FAILED, LEFT_OPEN
    return outcome
