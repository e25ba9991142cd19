import os
from datetime import timedelta

from django.apps import AppConfig

from queuety import clock
from queuety.jobs.outcomes import Outcome


class SupportConfig(AppConfig):
    name = "tests.support"

    def ready(self):
        """Faults that a test asks for in the processes that it starts."""
        if skew := os.environ.get("QUEUETY_TEST_CLOCK_SKEW"):
            true_now = clock.now
            clock.now = lambda: true_now() + timedelta(seconds=float(skew))
        if os.environ.get("QUEUETY_TEST_NO_OWNERSHIP_CHECK"):
            Outcome.belongs_to = lambda outcome, job: True
