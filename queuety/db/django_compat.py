"""Every private attribute of Django that queuety uses. A test fails if Django drops one."""

from typing import IO, Any

from django.db.backends.base.base import BaseDatabaseWrapper


def is_test_transaction(atomic_block: object) -> bool:
    """Return whether Django's `TestCase` has opened this block, which it will never commit."""
    return bool(getattr(atomic_block, "_from_testcase", False))


def pools(connection: BaseDatabaseWrapper) -> dict[str, Any]:
    """Return the open connection pools of this kind of database, by alias."""
    return getattr(connection, "_connection_pools", {})


def has_had_named_cursor(connection: BaseDatabaseWrapper) -> bool:
    """Return whether `iterator()` has opened a cursor on the PostgreSQL server."""
    return bool(getattr(connection, "_named_cursor_idx", 0))


def stream_of(output_wrapper: Any) -> IO[str]:
    """Return the stream behind a management command's `stdout` or `stderr`."""
    stream: IO[str] = output_wrapper._out
    return stream


def set_return_value(task_result: object, value: object) -> None:
    object.__setattr__(task_result, "_return_value", value)
