from argparse import ArgumentParser
from datetime import timedelta
from pathlib import Path
from typing import Any

from django.core.management.base import BaseCommand, CommandError

import queuety
from example_project.catalogue.workflows import SAMPLE, data_import


class Command(BaseCommand):
    help = "Dispatch the import of a CSV file with the columns sku, name, price and released_on."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", nargs="?", type=Path, default=SAMPLE, help="Default: a sample.")
        parser.add_argument("--deadline", type=int, metavar="SECONDS", help="Default: 24 hours.")
        parser.add_argument("--seconds-per-row", type=float, default=0, help="Slow it down.")

    def handle(self, *args: Any, file: Path, **options: Any) -> None:
        if not file.is_file():
            raise CommandError(f"There is no file {file}.")
        if not 0 <= (pause := options["seconds_per_row"]) <= 3600:
            raise CommandError("--seconds-per-row must be from 0 to 3600.")
        try:
            workflow_id = data_import.dispatch(
                {"source": str(file.resolve()), "seconds_per_row": pause},
                deadline=None if options["deadline"] is None else timedelta(0, options["deadline"]),
            )
        except (queuety.QueuetyError, OverflowError) as error:
            raise CommandError(error) from error
        self.stdout.write(f"Dispatched import #{workflow_id}. A worker will run it.")
