"""The process that writes the supervisor's log.

A project's logging handlers may block, start threads or open connections. Every later fork would
inherit those threads' locks and those connections, so the supervisor runs no handler itself.
"""

import logging
import math
import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Self

from django.db import connections

from queuety.conf import settings
from queuety.worker.processes import messages
from queuety.worker.processes.child_process import ChildProcess
from queuety.worker.processes.forking import exit_process
from queuety.worker.processes.ipc import Link, SharedStatus
from queuety.worker.processes.stop_signals import take_stop_signals

#: The least time between two starts of the process, in case a handler kills it each time.
RESTART_INTERVAL = 1.0

logger = logging.getLogger("queuety.worker")


class SupervisorLog:
    """Diverts the records that this thread logs to a child process, inside a `with` block."""

    def __init__(self) -> None:
        self.process: _LogProcess | None = None
        self._owner = os.getpid(), threading.get_ident()
        self._unsent: deque[messages.Log] = deque()
        self._start_after = -math.inf

    def __enter__(self) -> Self:
        logger.filters.insert(0, self._divert)
        return self

    def __exit__(self, *error: object) -> None:
        self._start_after = -math.inf
        self.check(now := time.monotonic())
        if process := self.process:
            process.stop(now)
            process.wait()
            self._unsent.extendleft(reversed(process.unwritten))
        logger.removeFilter(self._divert)
        for entry in self._unsent:
            _write_to_stderr(entry)

    def _divert(self, record: logging.LogRecord) -> bool:
        if (os.getpid(), threading.get_ident()) != self._owner:
            return True
        self._unsent.append(
            messages.Log(record.levelno, record.pathname, record.lineno, record.msg, record.args)
        )
        return False

    def check(self, now: float) -> float:
        """Send the new records, to a new process if need be. Return when to call this again."""
        if (process := self.process) and process.process_exit(0):
            self.process = None
            if process.unwritten:  # The first may have ended the process, so it is not sent again.
                _write_to_stderr(process.unwritten.popleft())
            self._unsent.extendleft(reversed(process.unwritten))
        if not self.process and now >= self._start_after:
            self._start_after = now + RESTART_INTERVAL
            try:
                self.process = _LogProcess()
            except OSError:
                while self._unsent:
                    _write_to_stderr(self._unsent.popleft())
        if not (process := self.process):
            return self._start_after
        while self._unsent:
            process.unwritten.append(self._unsent[0])
            process.link.post(self._unsent.popleft())
        return process.supervise(now)


class _LogProcess(ChildProcess):
    def __init__(self) -> None:
        super().__init__("queuety-log", _write_records)
        #: The records that have been sent, and that the process has not yet confirmed.
        self.unwritten: deque[messages.Log] = deque()

    def handle(self, message: object) -> None:
        if message is messages.Notice.LOGGED:
            self.unwritten.popleft()
        super().handle(message)


def _write_records(link: Link, status: SharedStatus) -> None:
    take_stop_signals(lambda number: None)  # It is needed until the supervisor's last moment.
    while not link.has_ended:
        for message in link.receive(timeout=None):
            if isinstance(message, messages.Log):
                status.deadline = time.monotonic() + settings().worker_timeout
                _write(message)
                status.deadline = math.inf
                link.send(messages.Notice.LOGGED)
            else:
                link.stop_receiving()
    link.send(messages.Notice.LEAVING)
    exit_process()


def _write(entry: messages.Log) -> None:
    try:
        logger.handle(
            logger.makeRecord(
                logger.name, entry.level, entry.path, entry.line, entry.template, entry.args, None
            )
        )
        connections.close_all()  # A handler may have used one, and the next record may be days off.
    except Exception as error:
        _write_to_stderr(entry, f" (logging raised {error!r})")


def _write_to_stderr(entry: messages.Log, note: str = "") -> None:
    text = entry.template % entry.args if entry.args else entry.template
    with suppress(Exception):  # There is nowhere else to write.
        sys.stderr.write(f"{logging.getLevelName(entry.level)} {text}{note}\n")
