"""Taking over SIGTERM and SIGINT, without passing that on to the processes that handlers fork."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

NUMBERS = (signal.SIGTERM, signal.SIGINT)

#: The handlers that the program had before ours.
_originals: dict[int, Any] = {}
_forking = threading.local()


@contextmanager
def on_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Take over SIGTERM and SIGINT for a while. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _restore_in_forks()
    before = take_stop_signals(handle)
    is_outermost = not _originals
    if is_outermost:
        _originals.update(before)
    try:
        yield
    finally:
        _install(before)
        if is_outermost:
            _originals.clear()


def take_stop_signals(handle: Callable[[int], None]) -> dict[int, Any]:
    """Install a handler for both signals, and return the handlers that it replaces."""
    return {number: signal.signal(number, lambda got, _: handle(got)) for number in NUMBERS}


def _install(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


@cache
def _restore_in_forks() -> None:
    """Restore the signals in a handler's forks. Otherwise `Pool.terminate()` would hang."""

    def block() -> None:  # Otherwise a signal that came before the restoration would be lost.
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, NUMBERS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def restore() -> None:
        _install(_originals)
        _originals.clear()
        unblock()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
