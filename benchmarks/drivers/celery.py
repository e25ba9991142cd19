"""Celery, with Redis as its broker and its store of results. Nothing that it stores is durable."""

from typing import Any

from celery import Celery, chain
from redis import Redis

from driver import STEPS, Counter, Driver, Kind, State, first_state, run_job, run_step

TUNED = {"pool": "solo", "worker_prefetch_multiplier": 64, "processes": 2}


def step(previous: State, given: dict[str, Any]) -> State:
    """A task gets only the result before it, so each is also sent the workflow's input."""
    return run_step(given | previous)


class Peer(Driver):
    plans = {
        "redis": {
            "jobs": TUNED | {"n": 4000},
            "workflows": TUNED | {"n": 600},
            "typical": TUNED | {"n": 400, "pool": "threads", "concurrency": 20},
            "network": TUNED | {"n": 400, "processes": 2, "pool": "threads", "concurrency": 32},
            "orm": TUNED | {"n": 400},
            "input": TUNED | {"n": 100},
            "enqueue": {"n": 3000},
            "latency": TUNED | {"n": 100, "processes": 1},
        }
    }

    def connect(self) -> None:
        url, _, self.prefix = self.url.partition("#")
        self.redis = Redis.from_url(url)
        self.app = Celery("peers", broker=url, backend=url)
        prefixed = {"global_keyprefix": self.prefix}
        self.app.conf.update(
            broker_transport_options=prefixed,
            result_backend_transport_options=prefixed,
            worker_enable_remote_control=False,
            **self.options("worker_prefetch_multiplier"),
        )
        self.job = self.app.task(name="job")(run_job)
        self.step = self.app.task(name="step")(step)

    def install(self) -> None:
        """Redis needs no schema."""

    def enqueue(self, kind: Kind, ids: range) -> None:
        for i in ids:
            if kind == "job":
                self.job.delay(i)
            else:
                given = first_state(i)
                chain(self.step.s({}, given), *[self.step.s(given) for _ in range(STEPS - 1)])()

    def work(self) -> None:
        flags = [f"--{name}={value}" for name, value in self.options("pool", "concurrency").items()]
        flags += [f"--without-{feature}" for feature in ("gossip", "mingle", "heartbeat")]
        self.app.worker_main(["--quiet", "worker", "--loglevel=ERROR", *flags])

    def count(self, counter: Counter) -> int:
        if counter == "queued":
            return self.redis.llen(f"{self.prefix}celery")
        stored = self.redis.mget(self.redis.keys(f"{self.prefix}*celery-task-meta-*"))
        results = [self.app.backend.decode(each) for each in stored]
        values = [each["result"] for each in results if each["status"] == "SUCCESS"]
        return sum(counter == "steps" or value is None or value["n"] == STEPS for value in values)
