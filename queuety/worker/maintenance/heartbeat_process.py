"""Heartbeats for a worker that runs handlers in the calling thread, where they can hold the GIL.

A forked process records them. A thread watches that process, and takes over if it dies or freezes.
Where a fork is not safe, the thread records them from the start.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from queuety.conf import settings
from queuety.db import dedicated_database
from queuety.db.workers import WorkerRecord
from queuety.engine import recovery
from queuety.engine.outage import Outage
from queuety.worker.maintenance.heartbeats import BEATS_PER_TIMEOUT
from queuety.worker.processes.forking import MAY_FORK_AFTER_CONNECTING, fork, kill_quietly
from queuety.worker.processes.ipc import Link, SharedStatus
from queuety.worker.processes.stop_signals import take_stop_signals

logger = logging.getLogger("queuety.worker")


@contextmanager
def heartbeats(worker: WorkerRecord) -> Iterator[None]:
    """Keep a worker alive whose first heartbeat has just been recorded."""
    interval = settings().worker_timeout / BEATS_PER_TIMEOUT
    status, is_over = SharedStatus(), threading.Event()
    status.deadline = time.monotonic() + 2 * interval

    def in_process() -> None:
        def wait(seconds: float) -> bool:
            theirs.receive(seconds)
            return theirs.has_ended

        take_stop_signals(lambda number: None)  # The handler that is running may still finish.
        if not wait(interval):
            _keep_beating(worker, wait, status)

    def in_thread() -> None:
        while not is_over.wait(interval / 2):
            if MAY_FORK_AFTER_CONNECTING:
                ours.receive()
                if not ours.has_ended and time.monotonic() <= status.deadline:
                    continue
                logger.warning("Process %s records no heartbeats, so a thread takes over.", pid)
            _keep_beating(worker, is_over.wait, status)

    with ExitStack() as stack:
        if MAY_FORK_AFTER_CONNECTING:
            ours, theirs = Link.pair()
            stack.callback(ours.close)
            stack.callback(kill_quietly, pid := fork("queuety-beat", in_process, [theirs]))
        thread = threading.Thread(target=in_thread, name="queuety-heartbeats", daemon=True)
        thread.start()
        stack.callback(thread.join, interval)  # A late heartbeat would register the worker again.
        stack.callback(is_over.set)
        yield


def _keep_beating(
    worker: WorkerRecord, wait: Callable[[float], bool], status: SharedStatus
) -> None:
    """Record heartbeats until `wait`, which sleeps between them, returns True."""
    db, interval = dedicated_database(urgent=True), settings().worker_timeout / BEATS_PER_TIMEOUT
    outage, pause = Outage(db), 0.0
    while not wait(pause):
        try:
            recovery.heartbeat(db, [worker])
        except Exception as error:
            pause = outage.note_failure(error)
        else:
            outage.end()
            status.deadline, pause = time.monotonic() + 2 * interval, interval
    db.disconnect()
