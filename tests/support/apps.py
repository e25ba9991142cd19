import os
from datetime import timedelta

from django.apps import AppConfig

import queuety
from queuety import clock
from queuety.jobs.outcomes import Outcome
from queuety.schedules import declared


class SupportConfig(AppConfig):
    name = "tests.support"

    def ready(self):
        """Faults that a test asks for in the processes that it starts."""
        if skew := os.environ.get("QUEUETY_TEST_CLOCK_SKEW"):
            true_now = clock.now
            clock.now = lambda: true_now() + timedelta(seconds=float(skew))
        if "QUEUETY_TEST_SETTINGS" in os.environ:
            declared.schedules.clear()  # The example's would tick in some test, once a day.
        if every := os.environ.get("QUEUETY_TEST_SCHEDULE"):
            from tests.support.jobs import echo

            queuety.schedule("ticker", echo, every=float(every), catch_up=True)
        if os.environ.get("QUEUETY_TEST_NO_OWNERSHIP_CHECK"):
            Outcome.belongs_to = lambda outcome, job: True
