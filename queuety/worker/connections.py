"""Keeps what one handler does to its database connections from reaching the next."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from queuety.db import VENDORS
from queuety.jobs.outcomes import Ending, Outcome

#: A thread that is idle this long closes its connections, before a server or firewall does.
IDLE_SECONDS = 1.0
LEFT_OPEN = "The handler left a transaction open, so its writes were rolled back"


class HandlerConnections:
    """The connections of the thread that creates it, as they stand before any handler runs."""

    def __init__(self) -> None:
        self._depths = [(each, len(each.atomic_blocks)) for each in connections.all()]

    def tidy(self, outcome: Outcome, *, return_to_pools: bool = False) -> Outcome:
        """A success whose writes have to be rolled back becomes a failure."""
        for connection, depth in self._depths:
            used = connection.connection is not None or connection.in_atomic_block
            if used and _reset(connection, depth) and outcome.ending is Ending.SUCCEEDED:
                outcome = Outcome(outcome.job, Ending.FAILED, LEFT_OPEN)
            if used and return_to_pools and getattr(connection, "pool", None):
                _close(connection)
        return outcome

    def distrust(self) -> None:
        """Have Django test each connection at its next use: the server may have dropped it."""
        for connection, _ in self._depths:
            connection.health_check_enabled, connection.health_check_done = True, False

    def close(self) -> None:
        for connection, _ in self._depths:
            _close(connection)

    @contextmanager
    def sparing_test_transactions(self) -> Iterator[None]:
        """A handler's database error must not break the transaction that a test runs in."""
        savepoints = [(each, each.savepoint()) for each, depth in self._depths if depth]
        try:
            yield
        finally:
            for connection, savepoint in savepoints:
                try:
                    connection.savepoint_commit(savepoint or "")
                except Error:
                    connection.needs_rollback = False
                    connection.savepoint_rollback(savepoint or "")


def _reset(connection: BaseDatabaseWrapper, depth: int) -> bool:
    """Returns whether there was a transaction to roll back."""
    left_open = len(connection.atomic_blocks) > depth
    while len(connection.atomic_blocks) > depth:
        with suppress(Error):
            connection.atomic_blocks[-1].__exit__(Error, None, None)
    if depth or connection.connection is None or not connection.settings_dict["AUTOCOMMIT"]:
        return left_open
    try:
        vendor = VENDORS.get(connection.vendor)
        if vendor and vendor(connection).has_raw_transaction():
            left_open = True
            connection.rollback()
        if not connection.autocommit:
            connection.set_autocommit(True)
        if connection.errors_occurred and not connection.is_usable():
            _close(connection)
        connection.errors_occurred = False
    except Exception:  # A handler can break a connection in ways that no driver's error covers.
        _close(connection)
    if not connection.force_debug_cursor:
        connection.queries_log.clear()
    return left_open


def _close(connection: BaseDatabaseWrapper) -> None:
    with suppress(Error):
        connection.close()
