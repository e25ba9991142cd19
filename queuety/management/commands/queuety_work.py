import os
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management.base import CommandError

from queuety.db import database
from queuety.management.base import QueuetyCommand
from queuety.text import NAME_LENGTH, brief
from queuety.validation import valid_name
from queuety.worker.config import WorkerConfig
from queuety.worker.inline import is_own_process
from queuety.worker.once import BATCH_SIZE, work_once
from queuety.worker.processes import forking, reloader
from queuety.worker.processes.supervisor import Supervisor
from queuety.worker.running.reporting import log_to_stderr
from queuety.worker.simple import SimpleWorker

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
    help = "Run jobs, workflow steps, schedules and deadline checks until stopped."

    def add_arguments(self, parser: ArgumentParser) -> None:
        usual, add = WorkerConfig(), parser.add_argument
        add("--once", action="store_true", help="Run one batch, check no deadlines, and exit.")
        add("--drain", action="store_true", help="Exit when nothing is due or claimed.")
        add("--reload", action="store_true", help="Restart when code changes. For development.")
        add("--simple", action="store_true", help="Run one job at a time here. For development.")
        add(
            "--queue",
            action="append",
            metavar="NAME",
            help="Serve only this queue, or these: a,b.",
        )
        add("--threads", type=int, metavar="N", help="Threads per process (4).")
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
        add("--health-file", metavar="PATH", help="Touch this file each second while healthy.")

    def get_check_kwargs(self, options: dict[str, Any]) -> Any:
        return {"databases": []}  # Checks of a database's features would connect to it.

    def handle(self, *args: Any, **options: Any) -> None:
        options["simple"] = not options["once"] and (options["simple"] or not forking.CAN_FORK)
        config = self._config(options)
        if options["once"]:
            self.require_tables()
            log_to_stderr(config.verbosity)
            work_once(config.queues, options["batch_size"] or BATCH_SIZE)
            return
        _require_real_threads()
        if is_own_process.get() and not options["simple"]:
            # On macOS, the children of a process that has connected may crash.
            forking.call_in_child(self._require_shared_database)
        else:
            self._require_shared_database()
        log_to_stderr(config.verbosity)
        if options["reload"] and not os.environ.pop(reloader.MARK, None):
            reloader.Reloader().run()
        elif options["simple"]:
            SimpleWorker(database(), config).work()
        else:
            Supervisor(config).run()

    def _require_shared_database(self) -> None:
        self.require_tables()
        db = database()
        if db.is_private or db.in_transaction:
            raise CommandError(
                "A worker's processes cannot see an in-memory database or a test's transaction. "
                "Use --once."
            )
        db.disconnect()

    def _config(self, options: dict[str, Any]) -> WorkerConfig:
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
        mode = next((_flag(name) for name in ("once", "simple") if options[name]), None)
        for name in (*LOOP_ONLY, "health_file") if mode else ():
            if options[name] is not None:
                self.stderr.write(f"{_flag(name)} has no effect with {mode}.")
        if "batch_size" in given and not options["once"]:
            self.stderr.write("--batch-size has no effect without --once.")
        named = [options["queue"]] if isinstance(options["queue"], str) else options["queue"]
        queues = list(dict.fromkeys(name for each in named or () for name in _queue_names(each)))
        return WorkerConfig(
            queues=queues or None,
            drain=options["drain"],
            verbosity=options["verbosity"],
            health_file=None if mode else _health_file(options["health_file"]),
            **{name: value for name, value in given.items() if name in LOOP_ONLY},
        )


def _health_file(given: str | None) -> Path | None:
    if given is None:
        return None
    # The file is not touched yet, because a worker that fails to start must not look alive.
    path = Path(given).absolute()
    if os.path.isdir(path):
        raise CommandError(f"--health-file must name a file, and {str(path)!r} is a folder.")
    if not os.path.isdir(path.parent):
        raise CommandError(f"--health-file needs the folder {str(path.parent)!r} to exist.")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise CommandError(f"--health-file needs permission to write {str(path)!r}.")
    return path


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _queue_names(given: str) -> list[str]:
    """Return the queues that one `--queue` names. A queue's own name may contain a comma too."""
    names = [part.strip() for part in given.split(",") if part.strip()] if "," in given else []
    whole = [given] if not names or len(given) <= NAME_LENGTH else []
    return [valid_name(name, "--queue") for name in (*names, *whole)]


def _require_real_threads() -> None:
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    is_gevent = gevent and any(map(gevent.is_module_patched, ("threading", "select", "socket")))
    if is_gevent or (eventlet and eventlet.already_patched):
        raise CommandError(
            f"{'gevent' if is_gevent else 'eventlet'} has patched this process, and a worker needs "
            "real threads. Patch in wsgi.py instead of manage.py, or not for queuety_work."
        )
