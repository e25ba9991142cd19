"""The installation at a glance, for the admin's overview and for `queuety status`."""

from datetime import timedelta

from queuety import clock
from queuety.db.metrics import ALWAYS
from queuety.reports import deadlines, failures, health, listing, queues, schedules
from queuety.reports.counting import MAX_COUNTED

MAX_WAIT = timedelta(minutes=10)
NEAR = timedelta(hours=1)
LINES = 8


class Overview:
    def __init__(self, longest_wait: timedelta = MAX_WAIT) -> None:
        now = clock.now()
        self.workers = health.workers()
        self.queues = queues.queues(self.workers)
        self.statuses = listing.workflows_by_status()
        self.held_back = listing.jobs_held_back()

        self.checks = health.deadline_checks()
        self.past_deadline = listing.first_due(ALWAYS, now, LINES)
        self.near_deadline = listing.first_due(now, now + NEAR, LINES)
        self.at_risk = deadlines.count_at_risk(MAX_COUNTED)

        self.causes = causes = {kind: read() for kind, read in failures.KINDS.items()}

        self.advice = health.advice() + queues.pauses(self.queues)
        self.warnings = [
            *health.warnings(self.workers, any_late=bool(self.past_deadline)),
            *queues.warnings(self.queues, longest_wait),
            *failures.dismissible_warnings("compensation", causes["failed_compensations"]),
            *failures.dismissible_warnings("hook", causes["failed_hooks"]),
            *failures.blocked_warnings(causes["blocked_jobs"]),
            *schedules.stopped().values(),
        ]
