"""How many deadlines each engine meets under mixed work. README.md has the method.

Usage: python on_time.py <the URL of a PostgreSQL server on which it may create databases>
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from driver import STEPS, Settings
from run import SPAWN, Figures, Trial, scratch

RELEASE = "7c01217"
STEP_SECONDS = 0.05
CONCURRENCY = 8
BURSTS, BURST_SECONDS = 4, 10
URGENT_SECONDS = 3

SYSTEMS: dict[str, tuple[str, Settings]] = {
    "queuety": ("queuety", {"threads": CONCURRENCY}),
    RELEASE: ("queuety", {"threads": CONCURRENCY}),
    "DBOS": ("dbos", {"worker_concurrency": CONCURRENCY, "polling_interval_sec": 0.01}),
    "DBOS, ranked": (
        "dbos",
        {"worker_concurrency": CONCURRENCY, "polling_interval_sec": 0.01, "priorities": True},
    ),
    # It has no priorities.
    "django-absurd": ("django_absurd", {"concurrency": CONCURRENCY, "poll_interval": 0.01}),
}
#: The load as a share of capacity, and the seconds that the runs which are not urgent have.
CASES = [(0.9, 3600), (1.2, None)]


class MixedTrial(Trial):
    def run(self) -> Figures:
        load, relaxed = self.settings["case"]
        size = round(load * BURST_SECONDS * CONCURRENCY / (STEPS * STEP_SECONDS))
        chance, began = random.Random(1), []
        allowed = [
            URGENT_SECONDS if chance.random() < 0.1 else relaxed for _ in range(BURSTS * size)
        ]
        marks = self.allocate(len(allowed) * STEPS)
        with closing(self.open()) as system:
            system.install()
            with self.workers() as (release, wait):
                release()
                start = time.monotonic() + 3
                for i, seconds in enumerate(allowed):
                    time.sleep(max(0, start + i // size * BURST_SECONDS - time.monotonic()))
                    began.append(time.monotonic())
                    system.enqueue_within(i, seconds)
                last_steps = marks[STEPS - 1 :: STEPS]
                # An urgent run may have been failed for being late, so it may never end.
                wait(
                    lambda: all(
                        at or s == URGENT_SECONDS for at, s in zip(last_steps, allowed, strict=True)
                    )
                )
                time.sleep(URGENT_SECONDS)
        took = [
            (at + STEP_SECONDS - since if at else float("inf"), seconds)
            for at, since, seconds in zip(last_steps, began, allowed, strict=True)
        ]
        met = [spent <= seconds for spent, seconds in took if seconds]
        urgent = [spent <= seconds for spent, seconds in took if seconds == URGENT_SECONDS]
        return {
            "% of deadlines met": 100 * sum(met) / len(met),
            "% of urgent ones": 100 * sum(urgent) / len(urgent),
            "s for the slowest other run": max(t for t, s in took if s != URGENT_SECONDS),
        }


@contextmanager
def code_of(system: str, folder: str) -> Iterator[None]:
    """Have new processes import the release, if that is the system to measure."""
    before = list(sys.path)
    if system == RELEASE:
        root = Path(__file__).parent.parent
        archive = subprocess.check_output(["git", "archive", RELEASE, "queuety"], cwd=root)
        subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)
        sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path[:] = before


def measure(server: str, system: str, case: tuple[float, float | None]) -> Figures:
    peer, settings = SYSTEMS[system]
    with (
        tempfile.TemporaryDirectory() as folder,
        code_of(system, folder),
        scratch("postgres", server, Path(folder)) as url,
        ProcessPoolExecutor(1, SPAWN) as pool,
    ):
        marks = Path(folder, "marks")
        trial = MixedTrial(peer, "postgres", "mixed", settings | {"case": case}, url, marks)
        return pool.submit(trial.run).result()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    os.environ["PEERS_STEP_SECONDS"] = str(STEP_SECONDS)
    for case in CASES:
        for system in SYSTEMS:
            figures = measure(sys.argv[1], system, case)
            text = ", ".join(f"{value:.1f} {unit}" for unit, value in figures.items())
            print(f"{case[0]:4.0%} load  {system:14} {text}", flush=True)
