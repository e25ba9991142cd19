import json
from argparse import SUPPRESS, ArgumentParser
from typing import Any

from django.core.management import CommandError
from django.template.defaultfilters import pluralize

from queuety.management.base import QueuetyCommand
from queuety.reports import health
from queuety.worker.logs import speak_up
from queuety.worker.once import check_deadlines
from queuety.workflows.registry import dispatch


class Command(QueuetyCommand):
    help = "Inspect and operate queuety."

    def add_arguments(self, parser: ArgumentParser) -> None:
        # Django's own options, which people also type after the verb.
        common = ArgumentParser(add_help=False, argument_default=SUPPRESS)
        common.add_argument("-v", "--verbosity", type=int, choices=range(4), help=SUPPRESS)
        common.add_argument("--settings", help=SUPPRESS)
        nouns = parser.add_subparsers(required=True, dest="noun")
        nouns.add_parser("status", parents=[common], help="Count workflows, and warn of trouble.")
        deadlines = nouns.add_parser("deadlines", help="Check deadlines.")
        verbs = deadlines.add_subparsers(required=True, dest="verb")
        verbs.add_parser(
            "check", parents=[common], help="Expire workflows, and run their handlers."
        )

        workflow = nouns.add_parser("workflow", help="Act on workflows.")
        verbs = workflow.add_subparsers(required=True, dest="verb")
        start = verbs.add_parser("dispatch", parents=[common], help="Start one, and print its id.")
        start.add_argument("name", help="The name of a workflow that has been registered.")
        start.add_argument("state", nargs="?", default="{}", help="A JSON object.")

    def handle(self, *args: Any, **options: Any) -> None:
        self.require_tables()
        if options["noun"] == "status":
            self._status()
        elif options["noun"] == "workflow":
            self._dispatch(options["name"], options["state"])
        else:
            self._check_deadlines(options["verbosity"])

    def _dispatch(self, name: str, state: str) -> None:
        try:
            parsed = json.loads(state)
        except (ValueError, RecursionError) as error:
            raise CommandError(f"The state is not valid JSON: {error}") from error
        self.stdout.write(str(dispatch(name, parsed)))

    def _status(self) -> None:
        counts = health.workflows_by_status() | {"live worker processes": health.live_processes()}
        for label, count in counts.items():
            self.stdout.write(f"{label:22} {count:>12,}")
        for warning in health.health_warnings():
            self.stdout.write(self.style.WARNING(warning))

    def _check_deadlines(self, verbosity: int) -> None:
        speak_up(verbosity)
        expired = check_deadlines()
        if verbosity:
            self.stdout.write(f"{expired} workflow{pluralize(expired)} expired.")
