"""Keeps what one handler does to its database connections from reaching another handler."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any
from weakref import WeakSet

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.dummy import base as dummy
from django.db.backends.signals import connection_created

from queuety.db import VENDORS, sessions
from queuety.jobs.lifecycle import Ending, Outcome
from queuety.worker.connection_limits import ConnectionLimit

#: A thread that is idle this long closes its connections, before a server or firewall does.
IDLE_SECONDS = 1.0
#: How long a handler waits for a server that has no connection to spare.
MAX_CONNECT_WAIT = 60.0
LEFT_OPEN = "The handler left a transaction open, so its writes were rolled back"

_CANCELLER = "queuety_cancel_statement"

Settings = dict[str, Any]

#: The settings that say which database an alias means, as they were when this process started.
_addresses: dict[str, Settings] = {}
#: Every connection that a `Session` looks after, in any thread.
_tracked: WeakSet[BaseDatabaseWrapper] = WeakSet()
#: The connections that handlers have opened in other ways, each with the thread that it is on.
_untracked: dict[BaseDatabaseWrapper, threading.Thread] = {}
#: What a fork copied from the parent. Closing any of it would close the parent's connection.
_inherited: list[object] = []


class Session:
    """One connection of a thread that runs handlers, and its state before any handler ran."""

    def __init__(
        self,
        connection: BaseDatabaseWrapper,
        address: Settings | None = None,
        limits: Mapping[str, ConnectionLimit] | None = None,
    ) -> None:
        self.connection = connection
        self._limits = limits or {}
        self._limit = self._limits.get(connection.alias)
        self.depth = len(connection.atomic_blocks)
        self._vendor = VENDORS.get(connection.vendor)
        self._settings = _copy(connection.settings_dict)
        #: This alias's entry in DATABASES, which all threads share, and how it last looked.
        self._shared = connections.settings[connection.alias]
        self._shared_before = _copy(self._shared)
        self._address = address or self._shared_before
        # A backend such as django-tenants' keeps its own state in attributes.
        added = vars(connection).keys() - _attributes_of_every_backend()
        self._attributes = {name: vars(connection)[name] for name in added}
        self._is_altered = self._has_begun = self._has_iterator = False

    def track(self) -> None:
        """Start to watch what is done with the connection."""
        connection = self.connection
        connection.execute_wrappers.insert(0, self._execute)
        vars(connection).update(connect=self._connect, chunked_cursor=self._chunked_cursor)
        if self._limit:
            vars(connection)["close"] = partial(self._close_and_release, self._limit)
        _tracked.add(connection)

    def untrack(self) -> None:
        with suppress(ValueError, KeyError):  # A handler may have removed them.
            del vars(self.connection)["connect"], vars(self.connection)["chunked_cursor"]
            self.connection.execute_wrappers.remove(self._execute)

    def _execute(self, execute: Callable[..., Any], sql: Any, *arguments: Any) -> Any:
        if type(sql) is not sessions.EngineSQL and not sessions.is_plain(sql):
            if sessions.is_begin(sql):
                self._has_begun = True
            else:
                self._is_altered = True
        return execute(sql, *arguments)

    def _chunked_cursor(self) -> Any:
        self._has_iterator = True
        return type(self.connection).chunked_cursor(self.connection)

    def _connect(self) -> None:
        connection = self.connection
        # The project may have changed DATABASES since, for example to rotate a password.
        for key, value in _copy(self._shared).items():
            if value != self._shared_before.get(key):
                connection.settings_dict[key] = value
        if self._limit:
            holds_another = any(
                connections[name] in it.holders for name, it in self._limits.items()
            )
            self._limit.connect(connection, self._connect_when_free, holds_another=holds_another)
        else:
            self._connect_when_free()
        self._is_altered = False  # Every new connection runs the statements that set it up.

    def _connect_when_free(self) -> None:
        connection, give_up_at = self.connection, time.monotonic() + MAX_CONNECT_WAIT
        while True:
            try:
                type(connection).connect(connection)
                return
            except Exception as error:
                if not sessions.is_server_full(error) or time.monotonic() > give_up_at:
                    raise
            time.sleep(0.25)

    def _close_and_release(self, limit: ConnectionLimit) -> None:
        """Close the connection, and let another thread connect while this handler still runs."""
        type(self.connection).close(self.connection)
        if self.connection.connection is None:
            limit.release(self.connection)

    def is_shareable(self) -> bool:
        """Return whether another job could use the connection now, and notice no difference."""
        connection = self.connection
        if self._is_altered or self._has_iterator or self._is_reconfigured():
            return False
        if connection.connection is None:
            return not connection.in_atomic_block
        if connection.in_atomic_block or connection.autocommit != self._settings["AUTOCOMMIT"]:
            return False
        has_begun, self._has_begun = self._has_begun, False
        try:
            self._close_if_broken()
            return not (has_begun and self._has_transaction())
        except Exception:  # A handler can break a connection in ways that no driver's error covers.
            return False

    def clean_up(self, return_to_pool: bool) -> bool:
        """Make the connection as good as new. Return whether a transaction was rolled back."""
        connection, left_open = self.connection, False
        if connection.connection is not None or connection.in_atomic_block:
            left_open = self._roll_back()
            self._has_begun = self._has_iterator = False
            if return_to_pool and not self._is_altered and getattr(connection, "pool", None):
                self.close()
        if (self._is_altered or self._is_reconfigured()) and not self.depth:
            self._reset()
        if self._limit and self._limit.holders:
            self._share(self._limit)
        return left_open

    def _share(self, limit: ConnectionLimit) -> None:
        """Give the connection up if another thread waits for one."""
        if limit.waiting or self.connection.connection is None:
            self.close()
        elif limit.is_full and self.connection.autocommit:
            limit.look_ahead(self.connection)

    def _is_reconfigured(self) -> bool:
        return (
            self.connection.settings_dict != self._settings
            or self._shared != self._shared_before
            or (bool(self._attributes) and self._has_other_attributes())
        )

    def _has_other_attributes(self) -> bool:
        return not self._attributes.items() <= vars(self.connection).items()

    def _roll_back(self) -> bool:
        connection = self.connection
        left_open = len(connection.atomic_blocks) > self.depth
        while len(connection.atomic_blocks) > self.depth:
            with suppress(Error):
                connection.atomic_blocks[-1].__exit__(Error, None, None)
        if self.depth or connection.connection is None or not self._settings["AUTOCOMMIT"]:
            return left_open
        try:
            if self._has_transaction():
                left_open = True
                connection.rollback()
            if not connection.autocommit:
                connection.set_autocommit(True)
            self._close_if_broken()
        except Exception:  # A handler can break a connection in ways that no driver's error covers.
            # Whatever was uncommitted has been lost with the connection.
            left_open |= self._has_begun or not connection.autocommit
            self.close()
        if not connection.force_debug_cursor:
            connection.queries_log.clear()
        return left_open

    def _has_transaction(self) -> bool:
        if self.connection.connection is None or not self._vendor:
            return False
        return self._vendor(self.connection).has_raw_transaction()

    def _close_if_broken(self) -> None:
        if self.connection.errors_occurred and not self.connection.is_usable():
            self.close()
        self.connection.errors_occurred = False

    def _reset(self) -> None:
        """Close the connection, which is the only sure way to undo everything in a session."""
        connection = self.connection
        if connection.connection is not None and getattr(connection, "pool", None):
            with suppress(Exception):
                connection.connection.close()  # The pool would pass the session on as it is.
        self.close()
        self._shared.update(_copy(self._address))
        if connection.settings_dict is not self._shared:
            self._settings = _copy(self._shared)
            connection.settings_dict = _copy(self._shared)
        self._shared_before = _copy(self._shared)
        vars(connection).update(self._attributes)
        self._is_altered = False

    def close(self) -> None:
        with suppress(Exception):
            self.connection.close()
        if self._limit:
            self._limit.release(self.connection)


def _copy(settings: Settings) -> Settings:
    """Copy the nested dicts but not their values, which may be objects such as an SSL context."""
    return {key: _copy(value) if type(value) is dict else value for key, value in settings.items()}


@cache
def _attributes_of_every_backend() -> frozenset[str]:
    return frozenset(vars(dummy.DatabaseWrapper({})))


class HandlerConnections:
    """The connections of one thread that runs handlers."""

    def __init__(self, own: list[Session], *, returns_to_pools: bool) -> None:
        self._sessions = own
        self._returns_to_pools = returns_to_pools

    @classmethod
    def for_this_thread(
        cls, limits: Mapping[str, ConnectionLimit] | None = None
    ) -> "HandlerConnections":
        """Give this thread new connections, each with its own copy of the settings."""
        made = []
        for alias in connections:
            connection = connections[alias] = connections.create_connection(alias)
            address = _addresses.get(alias, {})
            connection.settings_dict = _copy(connection.settings_dict | address)
            made.append(Session(connection, address, limits))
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
        tracked = [s for s in borrowed if not s.depth and "connect" not in vars(s.connection)]
        for session in tracked:
            session.track()
        try:
            yield cls(borrowed, returns_to_pools=False)
        finally:
            for session in tracked:
                session.untrack()
            for connection, savepoint in savepoints:
                try:
                    connection.savepoint_commit(savepoint or "")
                except Error:
                    connection.needs_rollback = False
                    connection.savepoint_rollback(savepoint or "")

    def clean_up(self) -> bool:
        """Clean up after a handler. Return whether it had left a transaction open."""
        left_open = False
        for session in self._sessions:
            left_open |= session.clean_up(self._returns_to_pools)
        if _untracked:
            _clean_up_untracked(closes_own=True)
        return left_open

    def reinstate(self) -> None:
        """Undo any assignment that a handler has made to `django.db.connections`."""
        for session in self._sessions:
            connections[session.connection.alias] = session.connection

    def are_shareable(self) -> bool:
        return all(session.is_shareable() for session in self._sessions)

    def check_before_next_use(self) -> None:
        """Have Django test each connection at its next use: the server may have dropped it."""
        for session in self._sessions:
            _check_before_next_use(session.connection)
        if _untracked:
            _clean_up_untracked(closes_own=False)

    def close(self) -> None:
        for session in self._sessions:
            session.close()


def failed_if_left_open(outcome: Outcome, left_open: bool) -> Outcome:
    """Turn a success into a failure if its writes had to be rolled back."""
    if left_open and outcome.ending is Ending.SUCCEEDED:
        outcome.ending, outcome.error = Ending.FAILED, LEFT_OPEN
    return outcome


def _check_before_next_use(connection: BaseDatabaseWrapper) -> None:
    # With autocommit off, a new connection would hide the loss of an open transaction.
    if connection.autocommit or not connection.settings_dict["AUTOCOMMIT"]:
        connection.health_check_enabled, connection.health_check_done = True, False


def set_up_process(*, engine: BaseDatabaseWrapper | None = None, pools: bool = True) -> None:
    """Prepare a new process to run handlers. `engine` is a connection that they never use."""

    def note(connection: BaseDatabaseWrapper, **kwargs: object) -> None:
        if connection is engine:
            return
        if vendor := VENDORS.get(connection.vendor):
            vars(connection)[_CANCELLER] = vendor(connection).statement_canceller()
        if connection not in _tracked:
            _untracked[connection] = threading.current_thread()

    connection_created.connect(note, weak=False)
    for alias, settings in connections.settings.items():
        if not pools:
            settings["OPTIONS"].pop("pool", None)
        _addresses[alias] = _copy(
            {key: settings[key] for key in ("ENGINE", "NAME", "HOST", "PORT", "OPTIONS")}
        )


def _clean_up_untracked(*, closes_own: bool) -> None:
    """Close the connections that no thread will use again, and have the others tested."""
    for connection, thread in _untracked.copy().items():
        is_own = closes_own and thread is threading.current_thread()
        if connection.connection is None:
            _untracked.pop(connection, None)
        elif thread.is_alive() and not is_own:
            if not connection.in_atomic_block:
                _check_before_next_use(connection)
        elif _untracked.pop(connection, None):
            connection.inc_thread_sharing()
            with suppress(Exception):
                connection.close()


def cancel_statements() -> None:
    """Stop what handlers are running on the servers, which would go on after this process exits."""
    for connection in [*_tracked, *_untracked]:
        if connection.connection is not None and (cancel := vars(connection).get(_CANCELLER)):
            with suppress(Exception):
                cancel()


def close_all() -> None:
    """Close this thread's connections and their pools, except any that is in a transaction."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            with suppress(Error):
                connection.close()
                sessions.close_pool(connection)


def prepare_to_fork() -> None:
    """Close SQLite's files. A child that inherited one open would think that it held its locks."""
    for connection in connections.all(initialized_only=True):
        if connection.vendor == "sqlite" and not connection.in_atomic_block:
            connection.close()


def forget_inherited() -> None:
    """Make a new process open connections and pools of its own."""
    for connection in connections.all(initialized_only=True):
        _inherited.extend([connection, sessions.forget_pools(connection)])
        del connections[connection.alias]
    _tracked.clear()
    _untracked.clear()
