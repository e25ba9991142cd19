"""queuety, run by its `queuety_work` command with no flags."""

import queuety
from django.core.management import call_command

from driver import STEPS, Driver, Kind, run_step

flow = queuety.workflow("workflow")
for _ in range(STEPS):
    flow = flow.then(run_step)


class Peer(Driver):
    plans = {
        "postgres": {"workflows": {"n": 10_000}},
        "sqlite": {"workflows": {"n": 10_000}},
    }
    queries = {
        "queued": "SELECT count(*) FROM queuety_job WHERE status = 'pending'",
        "done": "SELECT count(*) FROM queuety_workflow WHERE status = 'completed'",
        "steps": "SELECT count(*) FROM queuety_step WHERE status = 'completed'",
    }

    def connect(self) -> None:
        self.setup_django(INSTALLED_APPS=["queuety"])

    def install(self) -> None:
        call_command("migrate", verbosity=0)

    def enqueue(self, kind: Kind, ids: range) -> None:
        for i in ids:
            flow.dispatch({"id": i, "n": 0})

    def enqueue_bulk(self, kind: Kind, ids: range) -> None:
        flow.dispatch_many({"id": i, "n": 0} for i in ids)

    def work(self) -> None:
        call_command("queuety_work", verbosity=0)
