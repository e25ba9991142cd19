"""A record of what handlers did, kept in a file so that no database or process can undo it."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import queuety

FOLDER = "QUEUETY_TEST_FOLDER"


def folder():
    return Path(os.environ[FOLDER])


def leave(what, **details):
    run = queuety.current()
    entry = {
        "what": what,
        "workflow": run.workflow_id,
        "job": run.job_id,
        "step": run.step_name,
        "attempt": run.attempt,
        "pid": os.getpid(),
        "at": time.time(),
        **details,
    }
    descriptor = os.open(folder() / "trail", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, json.dumps(entry, default=str).encode() + b"\n")
    os.close(descriptor)


def read(what=None, workflow=None):
    path = folder() / "trail"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    entries = [SimpleNamespace(**json.loads(line)) for line in lines]
    return [e for e in entries if what in (None, e.what) and workflow in (None, e.workflow)]


def steps(workflow=None):
    """The names of the steps that started, in order."""
    return [entry.step for entry in read("step", workflow)]


def alerts():
    """The ids of the workflows whose hooks ran, sorted."""
    return sorted(entry.workflow for entry in read("alert"))


def open_gate(name="gate"):
    (folder() / name).touch()


def wait_at_gate(name="gate"):
    while not (folder() / name).exists():
        time.sleep(0.01)
