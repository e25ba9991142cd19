"""The undocumented attributes of Django, asgiref and Python that queuety uses. Each has a test.

A connection's plain state and methods, such as `in_atomic_block` and `is_usable`, are used in
place, as every database backend uses them. The same tests list those.
"""

import asyncio
import atexit
import multiprocessing.process
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from logging.handlers import QueueListener
from typing import IO, Any

from asgiref.sync import SyncToAsync
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.models import QuerySet
from django.db.transaction import Atomic
from django.dispatch import Signal

# Django


def atomic_blocks(connection: BaseDatabaseWrapper) -> list[Atomic]:
    """Return the open `atomic` blocks, with the outermost first."""
    return connection.atomic_blocks


def is_test_transaction(block: Atomic) -> bool:
    """Return whether Django's `TestCase` has opened this block, which it will never commit."""
    return bool(getattr(block, "_from_testcase", False))


def commits_on_exit(connection: BaseDatabaseWrapper) -> bool:
    """Return whether the outermost `atomic` block will commit, as it does under autocommit."""
    return connection.commit_on_exit


def before_next_commit(connection: BaseDatabaseWrapper, check: Callable[[], None]) -> None:
    """Run `check` just before the next commit, and roll back if it raises. It replaces any other.

    Django has no hook for this, but both `atomic` and `transaction.commit` call this method.
    """

    def commit() -> None:
        del vars(connection)["commit"]
        try:
            check()
        except BaseException:
            connection.rollback()
            raise
        connection.commit()

    vars(connection)["commit"] = commit


def logs_for_debug_alone(connection: BaseDatabaseWrapper) -> bool:
    """Return whether queries are logged because of DEBUG, and not because a test captures them."""
    return connection.queries_logged and not connection.force_debug_cursor


def forget_queries(connection: BaseDatabaseWrapper) -> None:
    """Empty the log of queries, unless a test is capturing them."""
    if not connection.force_debug_cursor:
        connection.queries_log.clear()


def unlogged_cursor(connection: BaseDatabaseWrapper, drivers_cursor: Any) -> CursorWrapper:
    return connection.make_cursor(drivers_cursor)


def ask_for_health_check(connection: BaseDatabaseWrapper) -> None:
    connection.health_check_enabled, connection.health_check_done = True, False


def close_if_health_check_fails(connection: BaseDatabaseWrapper) -> None:
    connection.close_if_health_check_failed()


def share_between_threads(connection: BaseDatabaseWrapper) -> None:
    connection.inc_thread_sharing()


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


def has_receivers(signal: Signal) -> bool:
    """Return whether anything is connected. Unlike `has_listeners`, this takes no lock."""
    return bool(signal.receivers)


def is_filtered(rows: QuerySet[Any]) -> bool:
    return bool(rows.query.has_filters())


def ordering_of(rows: QuerySet[Any]) -> list[Any]:
    return list(rows.query.order_by)


# asgiref


def is_in_asgi_request() -> bool:
    return SyncToAsync.thread_sensitive_context.get(None) is not None


def shared_executor() -> Executor:
    """Return what runs the thread-sensitive calls of `sync_to_async`."""
    return SyncToAsync.single_thread_executor


def set_shared_executor(executor: Executor) -> None:
    SyncToAsync.single_thread_executor = executor  # type: ignore[assignment]


@contextmanager
def loop_for_async_to_sync(get_loop: Callable[[], asyncio.AbstractEventLoop]) -> Iterator[None]:
    """Make this thread's `async_to_sync` use a loop, unless it was called from another."""
    local = vars(SyncToAsync.threadlocal)
    before = dict(local)
    outer = local.get("main_event_loop")
    if not (outer and local.get("main_event_loop_pid") == os.getpid() and outer.is_running()):
        local.update(main_event_loop=get_loop(), main_event_loop_pid=os.getpid())
    try:
        yield
    finally:
        local.clear()
        local.update(before)


# Python

running_loop = asyncio._get_running_loop
set_running_loop = asyncio._set_running_loop


def is_being_imported(module: str) -> bool:
    return getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)


def is_protocol(cls: type) -> bool:
    return getattr(cls, "_is_protocol", False)


def target_of(thread: threading.Thread) -> object:
    return vars(thread).get("_target")


def has_thread(listener: QueueListener) -> bool:
    return listener._thread is not None


def forget_thread(listener: QueueListener) -> None:
    listener._thread = None


def disown_parents_resources() -> None:
    """Keep a forked process's exit from cleaning up what belongs to its parent."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    multiprocessing.process._children = set()  # type: ignore[attr-defined]
    multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]


def wait_for_threads() -> None:
    """Wait for the threads that are not daemons, as Python does when it exits."""
    threading._shutdown()  # type: ignore[attr-defined]


def run_exit_functions() -> None:
    atexit._run_exitfuncs()
