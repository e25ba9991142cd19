"""The handlers alone, in threads that record nothing. No engine can pass this pace."""

import signal
from concurrent.futures import ThreadPoolExecutor

from django.db import transaction

from driver import FIRST_ROWS, STEPS, WORKLOAD, Counter, Driver, Kind, first_state, run_step

step = transaction.atomic(run_step) if WORKLOAD == "once" else run_step


def workflow(i: int) -> None:
    state = first_state(i)
    for _ in range(STEPS):
        state |= step(state)


class Peer(Driver):
    plans = {
        "postgres": {
            "typical": {"n": 1200, "processes": 2, "threads": 20, "if_distant": {"threads": 32}},
            "orm": {"n": 2500, "processes": 2, "threads": 4, "if_distant": {"threads": 16}},
            "once": {"n": 1500, "processes": 2, "threads": 4, "if_distant": {"threads": 16}},
        }
    }

    def connect(self) -> None:
        self.setup_django()

    def install(self) -> None:
        self.db.execute("CREATE SEQUENCE workers MINVALUE 0")

    def enqueue(self, kind: Kind, ids: range) -> None:
        """Do nothing, because each worker knows its share of the workflows."""

    def count(self, counter: Counter) -> int:
        rows = self.db.execute("SELECT count(*) FROM entries_entry").fetchone()[0] - FIRST_ROWS
        return {"queued": self.settings["n"], "steps": rows, "done": rows // STEPS}[counter]

    def work(self) -> None:
        (number,) = self.db.execute("SELECT nextval('workers')").fetchone()
        with ThreadPoolExecutor(self.settings["threads"]) as pool:
            list(pool.map(workflow, range(number, self.settings["n"], self.settings["processes"])))
            signal.pause()
