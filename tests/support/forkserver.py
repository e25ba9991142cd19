"""Runs `manage.py` in a fork of a process that has already imported Django and queuety.

Imports are three quarters of the cost of a short-lived worker, and tests start hundreds. The server
never reads the settings, so each fork does that, and sets Django up, as a new process would.
"""

import atexit
import ctypes
import gc
import json
import os
import runpy
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

from django.conf import settings

ROOT = Path(__file__).parents[2]
#: The variable by which a test knows the processes that it has started. It has 32 characters.
MARK = "QUEUETY_TEST_PROCESS"

_environment = dict(os.environ)
_asking = threading.Lock()


def can_use(environment):
    """Return whether a fork would behave as a new process with these variables does.

    Python reads its own variables only as it starts, and other settings may choose another driver.
    """
    if environment["DJANGO_SETTINGS_MODULE"] != "tests.settings":
        return False
    changed = dict(environment.items() ^ _environment.items())
    return not any(name.startswith(("PYTHON", "LANG", "LC_")) for name in changed)


class Fork:
    """A process with the part of `subprocess.Popen`'s interface that tests use."""

    def __init__(self, arguments, environment, log):
        self.returncode = None
        with _asking:
            self.pid = _ask([arguments, environment, str(log)])

    def poll(self):
        with _asking:
            if self.returncode is None:
                self.returncode = _ask(self.pid)
        return self.returncode

    def wait(self, timeout=180):
        give_up_at, pause = time.monotonic() + timeout, 0.001
        while self.poll() is None:
            if time.monotonic() > give_up_at:
                raise subprocess.TimeoutExpired("manage.py", timeout)
            time.sleep(pause := min(2 * pause, 0.05))
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _ask(request):
    server = _server()
    print(json.dumps(request), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


@cache
def _server():
    server = subprocess.Popen(
        [sys.executable, "-m", __name__, f"{settings.DATABASES['default']['ENGINE']}.base"],
        env=_environment | {MARK: "-" * 32},
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    atexit.register(server.communicate)
    return server


def _serve(backend):
    """Answer requests until the tests end. It returns only in a fork, with that fork's request."""
    for name in (backend, "django.contrib.admin", "queuety.management.commands.queuety_work"):
        import_module(name)
    assert not settings.configured
    gc.freeze()
    while line := sys.stdin.readline():
        if isinstance(request := json.loads(line), int):
            has_ended, status = os.waitpid(request, os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if has_ended else None
        elif not (answer := os.fork()):
            return request
        os.write(1, f"{json.dumps(answer)}\n".encode())
    sys.exit()


def _run(arguments, environment, log):
    os.setsid()
    # Other processes see only the variables that a process started with, so the mark is written
    # over the server's.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(MARK.encode()), environment[MARK].encode(), 32)
    os.environ.clear()
    os.environ.update(environment)
    with open(os.devnull) as nothing, open(log, "w") as output:
        for descriptor, file in enumerate([nothing, output, output]):
            os.dup2(file.fileno(), descriptor)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _run(*_serve(sys.argv[1]))
