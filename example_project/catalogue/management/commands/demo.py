import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.core.management import call_command
from django.core.management.base import BaseCommand, CommandError

import queuety
from example_project.catalogue import history
from example_project.catalogue.management.processes import exit_on_stop_signals, running
from example_project.catalogue.models import Product, StagedProduct
from example_project.catalogue.workflows import data_import
from queuety.models import Job

PATIENCE = 40


class Command(BaseCommand):
    help = "Run one import that completes and one that misses its deadline, on a real worker."

    def handle(self, *args: Any, **options: Any) -> None:
        call_command("migrate", verbosity=0)
        if not Job.objects.exists():
            self.say("Simulating orders, imports and support tickets, for the admin to show")
            history.play()
        self.say("Starting a worker. It checks deadlines every second, not every minute.")
        exit_on_stop_signals()
        with running("queuety_work", DEADLINE_CHECK_INTERVAL="1") as self.worker:
            self.say("1. An import with 24 hours to spare")
            self.follow(data_import.dispatch(), "completed")
            self.stdout.write(f"The catalogue has {Product.objects.count()} products.")

            self.say("2. A slow import with only 3 seconds, which is meant to miss its deadline")
            self.stdout.write(
                "Expect a WARNING when queuety forecasts the miss from the day's imports, and an "
                "ERROR when it fails the run."
            )
            self.stdout.flush()
            slow = data_import.dispatch({"seconds_per_row": 1}, deadline=timedelta(seconds=3))
            self.follow(slow, "failed")
            left = StagedProduct.objects.filter(workflow_id=slow).count()
            self.stdout.write(
                f"Its deadline handler sent the last mail above, and left {left} staged rows."
            )
        self.say("To see all this in the admin, run: make admin")

    def say(self, heading: str) -> None:
        self.stdout.write(self.style.MIGRATE_HEADING(f"\n{heading}"))
        self.stdout.flush()

    def follow(self, workflow_id: int, expected: str) -> None:
        unfinished = Job.objects.filter(workflow=workflow_id, status__in=["pending", "processing"])
        self.wait_until(lambda: not unfinished.exists())
        run = queuety.workflow_status(workflow_id)
        outcome = f"{run.status}: {run.error_message}" if run.error_message else run.status
        if run.status != expected:
            raise CommandError(f"Import #{run.id} was expected to be {expected}, but is {outcome}")
        self.stdout.write(self.style.SUCCESS(f"Import #{run.id} {outcome}"))

    def wait_until(self, condition: Callable[[], bool]) -> None:
        give_up_at = time.monotonic() + PATIENCE
        while not condition():
            if self.worker.poll() is not None or time.monotonic() > give_up_at:
                raise CommandError("The worker did not finish the import.")
            time.sleep(0.1)
