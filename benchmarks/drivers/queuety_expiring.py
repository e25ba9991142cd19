"""10,000 workflows that have all missed their deadline, each with a handler to run."""

import logging
import time
from datetime import UTC, datetime, timedelta

import queuety
from django.core.management import call_command

from driver import Kind, State, run_job
from drivers import queuety as plain

PLAN = {"expiry": {"n": 10_000}}


def handle(state: State) -> None:
    run_job(state["id"])


class Peer(plain.Peer):
    plans = {"postgres": PLAN, "sqlite": PLAN}
    queries = {
        "queued": "SELECT count(*) FROM queuety_workflow WHERE status = 'running'",
        "done": "SELECT count(*) FROM queuety_job WHERE status = 'completed'",
    }
    flow = queuety.workflow("late").then(handle, queue="unserved").on_deadline(handle)
    #: Far enough off that the worker is up by then, so that its start is not timed.
    deadline: datetime | None = None

    def connect(self) -> None:
        self.setup_django(INSTALLED_APPS=["queuety"], QUEUETY={"DEADLINE_CHECK_INTERVAL": 0.05})

    def enqueue_bulk(self, kind: Kind, ids: range) -> None:
        self.deadline = self.deadline or datetime.now(UTC) + timedelta(seconds=3)
        self.flow.dispatch_many([{"id": i} for i in ids], deadline=self.deadline)

    def began(self, first_handler: float) -> float:
        return self.deadline.timestamp() - time.time() + time.monotonic()

    def work(self) -> None:
        logging.disable(logging.ERROR)
        call_command("queuety_work", "--queue", "default", verbosity=0)
