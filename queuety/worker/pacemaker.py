"""A heartbeat for a worker that runs handlers in its own thread, where they can hold the GIL."""

import marshal
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import django
from django.conf import settings as django_settings
from django.db import Error

from queuety.conf import settings
from queuety.db import Database, dedicated_database, workers
from queuety.db.workers import WorkerRecord
from queuety.worker.chores import BEATS_PER_TIMEOUT
from queuety.worker.outage import Outage

# Most runs are over before a beat is needed, so until then it imports next to nothing.
_PROGRAM = f"""
import marshal, sys, time
delay, sys.path, arguments = marshal.load(sys.stdin.buffer)
time.sleep(delay)
import pickle, {__name__} as pacemaker
pacemaker.keep_beating(*pickle.loads(arguments))
"""


@contextmanager
def pacemaker(db: Database, worker: WorkerRecord) -> Iterator[None]:
    timeout = settings().worker_timeout
    arguments = pickle.dumps((worker, db.dedicated_settings(), timeout))
    orders = (timeout / BEATS_PER_TIMEOUT / 2, list(map(str, sys.path)), arguments)
    command = [sys.executable, "-c", _PROGRAM]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, process_group=0) as process:
        try:
            if process.stdin:  # Not as arguments, where the database's password would show.
                process.stdin.write(marshal.dumps(orders))
            yield
        finally:
            process.kill()


def keep_beating(worker: WorkerRecord, database_settings: dict[str, Any], timeout: float) -> None:
    django_settings.configure(
        DATABASES={"default": database_settings},
        INSTALLED_APPS=["queuety"],
        QUEUETY={"WORKER_TIMEOUT": timeout},
    )
    django.setup()
    db = dedicated_database(urgent=True)
    outage = Outage(db)
    while os.getppid() == worker.pid:
        try:
            workers.beat(db, [worker])
        except Error as error:
            time.sleep(outage.endure(error))
        else:
            outage.end()
            time.sleep(timeout / BEATS_PER_TIMEOUT)
