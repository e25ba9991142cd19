"""The example project, for the benchmarks that measure queuety alone."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import django
import psutil
from django.apps import apps
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connection

ROOT = Path(__file__).parent.parent


def set_up_empty_database(usage: str | None) -> None:
    if "DATABASE_URL" not in os.environ:
        raise SystemExit(usage)
    sys.path.insert(0, str(ROOT))
    os.environ["PYTHONPATH"] = str(ROOT / "benchmarks")
    os.environ |= {"DEBUG": "false", "SECRET_KEY": "for-benchmarks"}
    os.environ["DJANGO_SETTINGS_MODULE"] = "example_project.settings"
    django.setup()
    call_command("migrate", verbosity=0)
    if apps.get_model("queuety", "Workflow").objects.exists():
        raise SystemExit("This database is not empty.")


@contextmanager
def worker(*flags: str, **environment: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, str(ROOT / "manage.py"), "queuety_work", "-v", "0", *flags]
    process = subprocess.Popen(
        command, env=os.environ | environment, stderr=subprocess.DEVNULL, start_new_session=True
    )
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def megabytes(process: subprocess.Popen[bytes]) -> float:
    """Of the largest of a worker's processes, now."""
    supervisor = psutil.Process(process.pid)
    return max(each.memory_info().rss for each in [supervisor, *supervisor.children()]) / 2**20


def median_milliseconds(
    function: Callable[[], object], runs: int, undo: Callable[[], object] = lambda: None
) -> float:
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        function()
        times.append(1000 * (time.perf_counter() - began))
        undo()
    return statistics.median(times)


def wait_until(condition: Callable[[], object], seconds: float = 300) -> None:
    give_up_at = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > give_up_at:
            raise SystemExit("The work was not done in time.")
        time.sleep(0.05)


def model(name: str) -> Any:
    return apps.get_model("queuety", name)


def empty() -> None:
    tables = {each._meta.db_table for each in apps.get_app_config("queuety").get_models()}
    kept = {model("Worker")._meta.db_table, model("Definition")._meta.db_table}
    connection.ops.execute_sql_flush(connection.ops.sql_flush(no_style(), sorted(tables - kept)))


def copy_rows(name: str, copies: int, spread: int) -> None:
    """Multiply a table's rows, with all their ids shifted by multiples of `spread`."""
    meta, made = model(name)._meta, 1
    columns = [connection.ops.quote_name(field.column) for field in meta.fields]
    with connection.cursor() as cursor:
        while made < copies:
            more = min(made, copies - made, 128)
            values = [
                f"{column} + {made * spread}" if field.primary_key or field.is_relation else column
                for field, column in zip(meta.fields, columns, strict=True)
            ]
            cursor.execute(
                f"INSERT INTO {meta.db_table} ({', '.join(columns)}) "
                f"SELECT {', '.join(values)} FROM {meta.db_table} WHERE id < {more * spread}"
            )
            made += more
        for sql in connection.ops.sequence_reset_sql(no_style(), [model(name)]):
            cursor.execute(sql)
        analyze = {"postgresql": "VACUUM ANALYZE", "mysql": "ANALYZE TABLE"}
        cursor.execute(f"{analyze.get(connection.vendor, 'ANALYZE')} {meta.db_table}")
