import sysconfig
import threading
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.apps import apps
from django.core.management.base import CommandError
from django.utils import autoreload

from queuety.db import database
from queuety.management.base import QueuetyCommand
from queuety.text import brief
from queuety.validation import valid_name
from queuety.worker.logs import speak_up
from queuety.worker.once import BATCH_SIZE, work_once
from queuety.worker.plan import Plan
from queuety.worker.supervisor import Supervisor

RANGES = {
    "threads": (1, 1000),
    "processes": (1, 1000),
    "batch_size": (1, 1_000_000),
    "grace": (0, 86_400),
    "max_jobs": (1, 10**15),
    "max_memory": (1, 10**9),
}
LOOP_ONLY = ("threads", "processes", "grace", "max_jobs", "max_memory")


class Command(QueuetyCommand):
    help = "Run workflows' steps and check their deadlines, until stopped."

    def add_arguments(self, parser: ArgumentParser) -> None:
        usual, add = Plan(), parser.add_argument
        add("--once", action="store_true", help="Run one batch, check no deadlines, and exit.")
        add("--drain", action="store_true", help="Exit when nothing is due or claimed.")
        add("--reload", action="store_true", help="Restart when code changes. For development.")
        add("--queue", action="append", metavar="NAME", help="Serve this queue only. Repeatable.")
        add("--threads", type=int, metavar="N", help=f"Handlers in a process ({usual.threads}).")
        add("--processes", type=int, metavar="N", help=f"Processes ({usual.processes}).")
        add(
            "--batch-size", type=int, metavar="N", help=f"The most that --once runs ({BATCH_SIZE})."
        )
        add(
            "--grace",
            type=float,
            metavar="S",
            help=f"Seconds to finish on SIGTERM ({usual.grace}).",
        )
        add("--max-jobs", type=int, metavar="N", help="Replace a process after this many jobs.")
        add("--max-memory", type=int, metavar="MB", help="Replace a process that grows past this.")

    def handle(self, *args: Any, **options: Any) -> None:
        plan = self._plan(options)
        self.require_tables()
        speak_up(plan.verbosity)
        if options["once"]:
            work_once(plan.queues, options["batch_size"] or BATCH_SIZE)
            return
        _require_shared_database()
        if options["reload"]:
            _run_with_reloader(Supervisor(plan))
        else:
            Supervisor(plan).run()

    def _plan(self, options: dict[str, Any]) -> Plan:
        if len(modes := [_flag(m) for m in ("once", "drain", "reload") if options[m]]) > 1:
            raise CommandError(f"{' and '.join(modes)} cannot be used together.")
        given = {name: options[name] for name in RANGES if options[name] is not None}
        for name, value in given.items():
            least, most = RANGES[name]
            if (
                not isinstance(value, int | float if name == "grace" else int)
                or not least <= value <= most
            ):
                raise CommandError(
                    f"{_flag(name)} must be from {least} to {most:,}, not {brief(value)}."
                )
            if (name in LOOP_ONLY) == bool(options["once"]):
                mode = "with" if options["once"] else "without"
                self.stderr.write(f"{_flag(name)} has no effect {mode} --once.")
        named = [options["queue"]] if isinstance(options["queue"], str) else options["queue"]
        queues = [valid_name(name, "--queue") for name in dict.fromkeys(named or ())]
        return Plan(
            queues=queues or None,
            drain=options["drain"],
            verbosity=options["verbosity"],
            **{name: value for name, value in given.items() if name in LOOP_ONLY},
        )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _require_shared_database() -> None:
    db = database()
    if db.is_private or db.in_transaction:
        raise CommandError(
            "A worker's processes cannot see an in-memory database or a test's transaction. "
            "Use --once."
        )
    db.disconnect()


def _run_with_reloader(supervisor: Supervisor) -> None:
    def watch_apps(sender: autoreload.BaseReloader, **kwargs: object) -> None:
        # Only the children import handlers, so the reloader would not know their files.
        for app in apps.get_app_configs():
            if not Path(app.path).is_relative_to(sysconfig.get_path("purelib")):
                sender.watch_dir(Path(app.path), "**/*.py")

    running = threading.Lock()

    def run() -> None:
        with running:
            supervisor.run()

    autoreload.autoreload_started.connect(watch_apps)
    try:
        autoreload.run_with_reloader(run)
    finally:
        supervisor.stop()
        running.acquire()
