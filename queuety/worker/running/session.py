"""One connection that handlers use: what a job has done to it, and undoing that."""

import logging
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.dummy import base as dummy

from queuety import undocumented
from queuety.db import BEFORE_USE, VENDORS
from queuety.db.resets import Reset, reset_for

logger = logging.getLogger("queuety.worker")

#: How long a handler waits for a server that has no connection to spare.
MAX_CONNECT_WAIT = 60.0
#: A connection that a handler has used within this long is taken to be still open.
TRUSTED_SECONDS = 0.1

_RESET = "queuety_reset"
#: The methods of Django's connection that a `Session` stands in for.
_HOOKS = ("connect", "init_connection_state", "cursor", "chunked_cursor")
#: The modules whose cursors run only the SQL that Django and queuety write.
_WRITE_THEIR_SQL = ("django.db.models.sql.compiler", "django.db.backends.", "queuety.db.")

Settings = dict[str, Any]


class Session:
    """One connection of a thread that runs handlers, and its state before any handler ran."""

    def __init__(self, connection: BaseDatabaseWrapper, address: Settings | None = None) -> None:
        self.connection = connection
        self.depth = len(undocumented.atomic_blocks(connection))
        self._vendor = VENDORS.get(connection.vendor)
        self._settings = copy_settings(connection.settings_dict)
        #: This alias's entry in DATABASES, which all threads share, and how it last looked.
        self._shared = connections.settings[connection.alias]
        self._shared_before = copy_settings(self._shared)
        self._address = address or self._shared_before
        # A backend such as django-tenants' keeps its own state in attributes.
        added = vars(connection).keys() - _attributes_of_every_backend()
        self._attributes = {k: vars(connection)[k] for k in added if not k.startswith("queuety_")}
        self._is_tracked = False
        self._has_own_sql = self._has_iterator = False
        self.used_at = time.monotonic()

    def track(self) -> None:
        """Start to watch what is done with the connection."""
        hooks = {name: getattr(self, f"_{name}") for name in _HOOKS}
        vars(self.connection).update(hooks, **{BEFORE_USE: self._replace_if_lost})
        self._is_tracked = True
        if reset := self.reset:
            reset.is_active = True

    def untrack(self) -> None:
        if self._is_tracked:
            self.flush()
            if reset := self.reset:
                reset.is_active = False
            for name in (*_HOOKS, BEFORE_USE):
                del vars(self.connection)[name]

    @property
    def reset(self) -> Reset | None:
        """What resets the open connection, if its set-up was seen."""
        reset: Reset | None = vars(self.connection).get(_RESET)
        return reset if reset and reset.driver is self.connection.connection else None

    def _cursor(self) -> Any:
        self.used_at = time.monotonic()
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_djangos = caller.startswith(_WRITE_THEIR_SQL)
        self._has_own_sql |= not is_djangos
        cursor = type(self.connection).cursor(self.connection)
        if reset := self.reset:
            reset.note_cursor(is_djangos)
        return cursor

    def _replace_if_lost(self) -> None:
        """Test a connection that has been idle or has had an error, before queuety uses it."""
        connection, now = self.connection, time.monotonic()
        is_in_doubt = connection.errors_occurred or now > self.used_at + TRUSTED_SECONDS
        in_transaction = connection.in_atomic_block or not connection.autocommit
        if is_in_doubt and connection.connection is not None and not in_transaction:
            self.used_at, connection.errors_occurred = now, False
            if not connection.is_usable():
                logger.warning("A handler's database connection was lost, so it gets a new one.")
                self.close()

    def _chunked_cursor(self) -> Any:
        self._has_iterator = True
        return type(self.connection).chunked_cursor(self.connection)

    def _init_connection_state(self) -> None:
        connection = self.connection
        vars(connection)[_RESET] = reset_for(connection, connection.connection)
        type(connection).init_connection_state(connection)

    def _connect(self) -> None:
        connection, had_own_sql = self.connection, self._has_own_sql
        # The project may have changed DATABASES since, for example to rotate a password.
        for key, value in copy_settings(self._shared).items():
            if value != self._shared_before.get(key):
                connection.settings_dict[key] = value
        self._connect_when_free()
        self._has_own_sql = had_own_sql

    def _connect_when_free(self) -> None:
        connection, give_up_at = self.connection, None
        while True:
            try:
                type(connection).connect(connection)
                break
            except Exception as error:
                if connection.connection is not None:  # A receiver has failed.
                    self._discard()
                    raise
                is_late = give_up_at and time.monotonic() > give_up_at
                if is_late or not (self._vendor and self._vendor(connection).may_be_full(error)):
                    raise
                if not give_up_at:
                    give_up_at = time.monotonic() + MAX_CONNECT_WAIT
                    logger.warning("A handler is waiting for a connection: %s", error)
            time.sleep(0.25)
        if reset := self.reset:
            reset.end_set_up()

    def is_shareable(self) -> bool:
        """Return whether the job that has used the connection would not notice a clean-up."""
        connection, reset = self.connection, self.reset
        if self._has_iterator or connection.in_atomic_block or self._is_reconfigured():
            return False
        if not reset:
            return True
        if connection.autocommit != self._settings["AUTOCOMMIT"]:
            return False
        if reset.SEES_CHANGES:
            with suppress(Exception):
                return not (reset.is_used or self._has_transaction())
        return not self._has_own_sql

    def clean_up(self, return_to_pool: bool) -> bool:
        """Make the connection as good as new. Return whether a transaction was rolled back."""
        connection, left_open = self.connection, False
        if connection.connection is not None or connection.in_atomic_block:
            left_open = self._roll_back()
        if self._is_tracked:
            if self._is_reconfigured():
                self._restore_settings()
            elif (reset := self.reset) and reset.is_used:
                self._end_job(reset)
            if return_to_pool and self.reset and getattr(connection, "pool", None):
                self.flush()
                self.close()
        undocumented.forget_queries(connection)
        self._has_own_sql = self._has_iterator = False
        return left_open

    def _end_job(self, reset: Reset) -> None:
        with suppress(Exception):
            # With AUTOCOMMIT off in the settings, the job may still have a transaction open.
            if (self.connection.autocommit or not self._has_transaction()) and reset.end_job():
                return
        self._discard()

    def flush(self) -> None:
        """Send the reset now, if it is waiting for the next statement."""
        try:
            if reset := self.reset:
                reset.flush()
        except Exception:
            self._discard()

    def _is_reconfigured(self) -> bool:
        return (
            self.connection.settings_dict != self._settings
            or self._shared != self._shared_before
            or not self._attributes.items() <= vars(self.connection).items()
        )

    def _roll_back(self) -> bool:
        connection = self.connection
        left_open = False
        while len(blocks := undocumented.atomic_blocks(connection)) > self.depth:
            left_open = True
            with suppress(Error):
                blocks[-1].__exit__(Error, None, None)
        if self.depth or connection.connection is None or not self._settings["AUTOCOMMIT"]:
            return left_open
        reset = self.reset
        try:
            if (not reset or reset.may_have_transaction()) and self._has_transaction():
                left_open = True
                connection.rollback()
            if not connection.autocommit:
                connection.set_autocommit(True)
            is_in_doubt = connection.errors_occurred or _is_closed(connection.connection)
            if is_in_doubt and not connection.is_usable():
                self.close()
            connection.errors_occurred = False
        except Exception:  # A handler can break a connection in ways that no driver's error covers.
            # Whatever was uncommitted has been lost with the connection.
            left_open |= not connection.autocommit
            self.close()
        return left_open

    def _has_transaction(self) -> bool:
        return bool(self._vendor and self._vendor(self.connection).has_raw_transaction())

    def _restore_settings(self) -> None:
        connection = self.connection
        vars(connection).update(self._attributes)
        self._discard()
        self._shared.update(copy_settings(self._address))
        if connection.settings_dict is not self._shared:
            self._settings = copy_settings(self._shared)
            connection.settings_dict = copy_settings(self._shared)
        self._shared_before = copy_settings(self._shared)

    def _discard(self) -> None:
        """End the session, which Django's pool would otherwise pass on as it is."""
        if self.connection.connection is not None and getattr(self.connection, "pool", None):
            with suppress(Exception):
                self.connection.connection.close()
        self.close()

    def close(self) -> None:
        with suppress(Exception):
            self.connection.close()


def _is_closed(driver: Any) -> bool:
    """Return whether a handler has closed the driver's connection, as psycopg or MySQLdb says."""
    return bool(getattr(driver, "closed", False) or not getattr(driver, "open", True))


def is_tracked(connection: BaseDatabaseWrapper) -> bool:
    return BEFORE_USE in vars(connection)


def copy_settings(settings: Settings) -> Settings:
    """Copy the nested dicts but not their values, which may be objects such as an SSL context."""
    return {
        key: copy_settings(value) if type(value) is dict else value
        for key, value in settings.items()
    }


@cache
def _attributes_of_every_backend() -> frozenset[str]:
    return frozenset(vars(dummy.DatabaseWrapper({})))
