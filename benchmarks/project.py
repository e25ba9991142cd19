"""The example project, for the benchmarks that measure queuety alone."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import django
from django.apps import apps
from django.core.management import call_command

ROOT = Path(__file__).parent.parent


def set_up_empty_database(usage: str | None) -> None:
    if "DATABASE_URL" not in os.environ:
        raise SystemExit(usage)
    sys.path.insert(0, str(ROOT))
    os.environ["PYTHONPATH"] = str(ROOT / "benchmarks")
    os.environ["DJANGO_SETTINGS_MODULE"] = "example_project.settings"
    django.setup()
    call_command("migrate", verbosity=0)
    if apps.get_model("queuety", "Workflow").objects.exists():
        raise SystemExit("This database is not empty.")


@contextmanager
def worker(*flags: str, **environment: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, str(ROOT / "manage.py"), "queuety_work", "-v", "0", *flags]
    process = subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def wait_until(condition: Callable[[], object], seconds: float = 300) -> None:
    give_up_at = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > give_up_at:
            raise SystemExit("The work was not done in time.")
        time.sleep(0.05)
