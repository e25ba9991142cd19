"""queuety, run by its `queuety_work` command with no flags."""

from datetime import timedelta

import queuety
from django.core.management import call_command

from driver import STEPS, WORKLOAD, Driver, Kind, first_state, run_job, run_step

flow = queuety.workflow("workflow")
for _ in range(STEPS):
    if WORKLOAD == "children":
        flow = flow.run_workflow(queuety.workflow("child").then(run_step))
    else:
        flow = flow.then(run_step, atomic=WORKLOAD == "once")


@queuety.job
def job(i: int) -> None:
    run_job(i)


DRAINS = {"workflows": {"n": 10_000}, "jobs": {"n": 80_000}}
REAL_WORK = {
    "typical": {"n": 150},
    "network": {"n": 150},
    "orm": {"n": 2500},
    "once": {"n": 800},
    "input": {"n": 1500},
    "children": {"n": 800},
}
DISPATCHES = {
    "enqueue": {"n": 5000},
    "enqueue-workflow": {"n": 2500},
    "bulk": {"n": 100_000},
    "latency": {"n": 100, "pause": 0.05},
    "lone": {"n": 100, "pause": 0.05},
}


class Peer(Driver):
    plans = {
        "postgres": DRAINS | REAL_WORK | DISPATCHES,
        "sqlite": DRAINS | DISPATCHES,
        "mariadb": DRAINS,
        "mysql": DRAINS,
    }
    flow = flow
    queries = {
        "queued": "SELECT count(*) FROM queuety_job WHERE status = 'pending'",
        "done": "SELECT (SELECT count(*) FROM queuety_workflow WHERE status = 'completed') + "
        "(SELECT count(*) FROM queuety_job WHERE status = 'completed' AND role = 'job' "
        "AND finished_at IS NOT NULL)",
        "steps": "SELECT count(*) FROM queuety_step WHERE status = 'completed'",
    }

    def connect(self) -> None:
        self.setup_django(INSTALLED_APPS=["queuety"])

    def install(self) -> None:
        call_command("migrate", verbosity=0)

    def enqueue(self, kind: Kind, ids: range) -> None:
        for i in ids:
            if kind == "job":
                job.dispatch(i)
            else:
                self.flow.dispatch(first_state(i))

    def enqueue_bulk(self, kind: Kind, ids: range) -> None:
        if kind == "job":
            job.dispatch_many([{"i": i} for i in ids])
        else:
            self.flow.dispatch_many(map(first_state, ids))

    def enqueue_within(self, i: int, seconds: float | None) -> None:
        flow.dispatch({"id": i, "n": 0}, deadline=timedelta(seconds=seconds) if seconds else None)

    def work(self) -> None:
        processes = self.settings.get("children", 1)
        call_command("queuety_work", verbosity=0, processes=processes, **self.options("threads"))
