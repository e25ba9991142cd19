"""Real workers, and other commands, in processes of their own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import count
from uuid import uuid4

import psutil
from django.db import connection, transaction

from tests.support import forkserver, trail
from tests.support.driving import wait_until
from tests.support.forkserver import MARK, ROOT

MANAGE = ROOT / "manage.py"

#: With these variables, a Python process lacks what Python lacks on Windows.
LIKE_WINDOWS = {"PYTHONPATH": f"{ROOT / 'tests/support/like_windows'}{os.pathsep}{ROOT}"}

_numbers = count()


def database_settings(**changes):
    """This test's database, for another process."""
    return json.loads(json.dumps(connection.settings_dict, default=str)) | changes


def environment_for(settings):
    overrides = {"DATABASES": {"default": database_settings()}} | settings
    return os.environ | {
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        "QUEUETY_TEST_SETTINGS": json.dumps(overrides),
    }


class Process:
    """`manage.py` with some arguments, on the test's database."""

    def __init__(self, *arguments, settings=None, env=None, script=MANAGE, cwd=None):
        self._mark = uuid4().hex
        self._log = trail.folder() / f"process-{next(_numbers)}.log"
        command = [str(each) for each in (script, *arguments)]
        env = environment_for(settings or {}) | {MARK: self._mark} | (env or {})
        is_ordinary = script == MANAGE and not cwd and "--reload" not in command
        with self._log.open("w") as log:
            if is_ordinary and forkserver.can_use(env):
                self.popen = forkserver.Fork(command, env, self._log)
            else:
                self.popen = subprocess.Popen(
                    [sys.executable, *command],
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    cwd=cwd,
                )
        self.pid = self.popen.pid

    @property
    def output(self):
        return self._log.read_text()

    @property
    def is_running(self):
        return self.popen.poll() is None

    @property
    def is_ready(self):
        return "is ready" in self.output

    def family(self):
        """The process and all that it has started, including any that have outlived it."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARK) == self._mark:
                    found.append(psutil.Process(process.pid))
        return sorted(found, key=lambda each: (each.create_time(), each.pid))

    def named(self, *names):
        """Its children that have one of these names after "queuety-", oldest first."""
        found = []
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.pid).children():
                with suppress(psutil.NoSuchProcess):
                    if child.name().removeprefix("queuety-") in names:
                        found.append(child)
        return sorted(found, key=lambda child: (child.create_time(), child.pid))

    def children(self):
        """The processes that claim jobs or run handlers, oldest first."""
        return self.named("shared", "hooks", "alone", "handler")

    def signal(self, number):
        self.popen.send_signal(number)

    def signal_group(self, number):
        """Signal all its processes, as systemd does with a control group."""
        self.signal(number)
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                if process.pid != self.pid:
                    process.send_signal(number)

    def freeze(self):
        """Between transactions, since one frozen with SQLite's write lock would stop everyone."""
        with transaction.atomic():
            self.signal_group(signal.SIGSTOP)
            everyone = self.family()
            wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in everyone))

    def wait(self, seconds=60):
        return self.popen.wait(seconds)

    def kill(self):
        """As when its host vanishes."""
        self.signal_group(signal.SIGSTOP)  # So that none reacts to the death of another.
        self.signal_group(signal.SIGKILL)
        self.popen.wait()
        # The kernel resumes a stopped process group once its parent is dead, so a handler may
        # have had a moment in which to start a program.
        while survivors := self.family():
            for process in survivors:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


class Workers:
    """Starts workers for one test. Keyword arguments in capitals go into QUEUETY."""

    def __init__(self):
        self.started = []

    def command(self, *arguments, settings=None, **options):
        queuety = {key: options.pop(key) for key in list(options) if key.isupper()}
        settings = {"QUEUETY": queuety} | (settings or {})
        self.started.append(Process(*arguments, settings=settings, **options))
        return self.started[-1]

    def start(self, *flags, **options):
        return self.command("queuety_work", *flags, **options)

    def start_and_wait(self, *flags, **options):
        worker = self.start(*flags, **options)
        wait_until(lambda: worker.is_ready)
        return worker

    def drain(self, *flags, **options):
        worker = self.start("--drain", *flags, **options)
        assert worker.wait(120) == 0, worker.output
        return worker

    def owner_of(self, pid):
        [worker] = [w for w in self.started if pid in [child.pid for child in w.children()]]
        return worker

    def end_all(self):
        while self.started:
            process = self.started.pop(0)
            process.kill()
            print(process.output[-3000:], file=sys.stderr)


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
