"""Starting and ending a worker's processes.

Each one is forked from the process that `manage.py` set up, so it has the same settings, patches
and imports. A fork also copies connections and locks, and copies no thread. This module deals with
those differences.
"""

import atexit
import ctypes
import gc
import io
import logging
import os
import queue
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from logging.handlers import QueueListener
from typing import NoReturn, cast

import psutil
from django.core.cache import caches

from queuety import undocumented
from queuety.db import forks
from queuety.worker.processes import ipc, systemd
from queuety.worker.processes.ipc import Link
from queuety.worker.running import open_connections

CAN_FORK = hasattr(os, "fork")
#: On macOS, a child crashes in Kerberos or in a name lookup if its parent has used them.
MAY_FORK_AFTER_CONNECTING = CAN_FORK and sys.platform != "darwin"
#: How long a process may take over its exit hooks while the worker is stopping.
EXIT_SECONDS = 5.0
#: Prefixes of the names or modules of threads that their libraries restart after a fork.
_RESTARTED_THREADS = ("sentry", "otel", "ddtrace", "queuety")
# Options of Linux's prctl.
_SET_PARENT_DEATH_SIGNAL, _SET_NAME, _SET_CHILD_SUBREAPER = 1, 15, 36

logger = logging.getLogger("queuety.worker")

_forking = threading.local()
_exiting = threading.Lock()


def fork(name: str, main: Callable[[], object], links: Collection[Link]) -> int:
    """Run `main` in a new process, in a session and process group of its own. Return its pid.

    The process keeps only the given links, which are closed here.
    """
    _prepare_for_forks()
    _flush_output()
    forks.close_sqlite_files()
    listeners = list(_log_listeners().values())
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning, __name__)
    _forking.links, parent = links, os.getpid()
    try:
        pid = os.fork()
    finally:
        _forking.links = ()
        if os.getpid() == parent:
            for link in links:
                link.close()
    if pid:
        return pid
    try:
        _become_child(name, listeners)
        main()
        os._exit(0)
    except BaseException:
        logger.exception("Process %s has failed.", os.getpid())
    finally:
        os._exit(1)


def call_in_child(function: Callable[[], object]) -> None:
    """Call a function in a process that then exits, and raise here whatever it raises."""
    ours, theirs = Link.pair()

    def main() -> None:
        try:
            function()
        except Exception as error:
            theirs.send(error)

    pid = fork("queuety-check", main, [theirs])
    try:
        while not ours.has_ended:
            for error in ours.receive(timeout=None):
                raise cast(Exception, error)
    finally:
        kill_quietly(pid)
        ours.close()


def _after_any_fork() -> None:
    """Run in every new process, including those that handlers fork."""
    # Collecting an object that the parent still uses could close the parent's connection.
    gc.freeze()
    ipc.close_links(kept=getattr(_forking, "links", ()))


@cache
def _prepare_for_forks() -> None:
    os.register_at_fork(after_in_child=_after_any_fork)


def _become_child(name: str, listeners: list[QueueListener]) -> None:
    global _exiting
    _exiting = threading.Lock()
    os.setsid()
    _prctl(_SET_NAME, name.encode())
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    flush_each_line()
    systemd.hide()
    forks.forget_inherited()
    for alias in caches:
        with suppress(AttributeError):  # The parent has not used this cache.
            del caches[alias]
    undocumented.disown_parents_resources()
    for listener in listeners:
        _restart(listener)
    _renew_sentry_transport()


def _renew_sentry_transport() -> None:
    """Give Sentry a new queue and connection, since it would go on using the parent's."""
    sentry = sys.modules.get("sentry_sdk")
    if sentry and hasattr(sentry, "get_client") and (client := sentry.get_client()).transport:
        client.transport = sentry.transport.make_transport(client.options)


def _log_listeners() -> dict[threading.Thread, QueueListener]:
    """Return the listeners that write this process's queued log records, by their threads."""
    owners = {
        t: getattr(undocumented.target_of(t), "__self__", None) for t in threading.enumerate()
    }
    return {
        thread: owner
        for thread, owner in owners.items()
        if isinstance(owner, QueueListener)
        and isinstance(owner.queue, queue.Queue | queue.SimpleQueue)
    }


def warn_of_threads() -> None:
    """Warn of threads that the project has started, since forked processes will not have them."""
    known = {threading.main_thread(), threading.current_thread(), *_log_listeners()}
    others = [thread for thread in threading.enumerate() if thread not in known]
    if lost := [thread.name for thread in others if not _is_restarted_by_its_library(thread)]:
        logger.warning(
            "Handlers run in forked processes, which lack these threads: %s. If handlers need one, "
            "start it again from os.register_at_fork(after_in_child=...).",
            ", ".join(lost),
        )


def _is_restarted_by_its_library(thread: threading.Thread) -> bool:
    # Sentry gives some of its threads no name, so the module of the thread's function counts too.
    module = getattr(undocumented.target_of(thread), "__module__", None) or ""
    return any(name.lower().startswith(_RESTARTED_THREADS) for name in (thread.name, module))


def _restart(listener: QueueListener) -> None:
    if isinstance(listener.queue, queue.Queue):
        # The copy has the parent's records, and would wake the parent's thread instead of ours.
        type(listener.queue).__init__(listener.queue, listener.queue.maxsize)
    undocumented.forget_thread(listener)
    listener.start()
    atexit.register(_stop, listener)


def _stop(listener: QueueListener) -> None:
    """Write the records that are still queued."""
    if undocumented.has_thread(listener):
        listener.stop()


def _prctl(option: int, value: int | bytes) -> None:
    if sys.platform == "linux":
        argument = ctypes.c_char_p(value) if isinstance(value, bytes) else ctypes.c_ulong(value)
        ctypes.CDLL(None).prctl(option, argument, *[ctypes.c_ulong(0)] * 3)


def adopt_orphans() -> None:
    """Become a subreaper, so that daemonized subprocesses stay descendants of this process."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def has_programs() -> bool:
    """Return whether any program that this process started is still running."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def kill_programs(pid: int) -> None:
    """Kill all the descendants of a process, and the process groups that they have made."""
    with suppress(psutil.Error):
        for program in psutil.Process(pid).children(recursive=True):
            with suppress(OSError):
                group = os.getpgid(program.pid)
                os.kill(program.pid, signal.SIGKILL)
                if group not in (pid, os.getpgrp()):
                    os.killpg(group, signal.SIGKILL)


def kill_process(pid: int) -> None:
    """Kill one of the worker's processes, and every program that it has started."""
    with suppress(OSError):
        os.kill(pid, signal.SIGSTOP)  # So that it starts no more while they are being found.
    kill_programs(pid)
    for kill in (os.kill, os.killpg):
        with suppress(OSError):
            kill(pid, signal.SIGKILL)


def kill_quietly(pid: int) -> None:
    """Kill a child that starts no programs, and wait until it is gone."""
    with suppress(OSError):  # A handler may have waited for it already.
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def reap_as_init(own: Collection[int]) -> None:
    """If this process is PID 1, as in a container, reap the zombies that it has inherited."""
    if os.getpid() == 1:
        for child in psutil.Process().children():
            if child.pid not in own:
                with suppress(OSError):
                    os.waitpid(child.pid, os.WNOHANG)


def exit_process(*, stops_handlers: bool = False) -> NoReturn:
    """Run the project's exit hooks, and exit. Any thread may call this.

    With `stops_handlers`, handlers are still running. Their threads are not waited for, and the
    programs and statements that they started are stopped.
    """
    _exiting.acquire()
    try:
        if stops_handlers:
            kill_programs(os.getpid())
            open_connections.cancel_statements()
        else:
            undocumented.wait_for_threads()
        undocumented.run_exit_functions()
        _flush_output()
        if stops_handlers:
            kill_programs(os.getpid())
    finally:
        os._exit(0)


def flush_each_line() -> None:
    """Have `print()` show each line at once. Python holds lines back from a pipe or a file."""
    for stream in (sys.stdout, sys.__stdout__):
        if isinstance(stream, io.TextIOWrapper):
            with suppress(OSError, ValueError):  # It is closed, or nobody reads it.
                stream.reconfigure(line_buffering=True)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # A handler may have closed or replaced it.
            stream.flush()


def start_thread(name: str, target: Callable[[], object]) -> None:
    """Start a thread that this process cannot work without. If it fails, the process exits."""

    def run() -> None:
        try:
            target()
        except BaseException:
            try:
                logger.exception("The thread %s of process %s has failed.", name, os.getpid())
            finally:
                os._exit(1)

    threading.Thread(target=run, name=name, daemon=True).start()


def megabytes() -> float:
    """Return the memory that this process has now."""
    return psutil.Process().memory_info().rss / 2**20
