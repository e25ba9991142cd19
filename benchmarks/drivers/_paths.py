"""queuety with one special path turned off, for `paths.py`."""

import math
from collections.abc import Callable
from importlib import import_module

import queuety

from driver import STEPS, Kind, run_step
from drivers import queuety as plain
from drivers import queuety_function


def setting(path: str, value: object) -> Callable[[], None]:
    """Return a function that replaces the attribute at "module:attribute", which must exist."""

    def replace() -> None:
        module, _, attribute = f"queuety.{path}".partition(":")
        *owners, name = attribute.split(".")
        owner = import_module(module)
        for each in owners:
            owner = getattr(owner, each)
        getattr(owner, name)
        setattr(owner, name, value)

    return replace


def nothing(*args: object, **kwargs: object) -> None:
    return None


SWITCHES = {
    "prefetch": setting("worker.running.prefetch:MAX_PREFETCHED", 0),
    "next steps": setting("engine.work_cycle:claim_next_steps", nothing),
    "claiming at admission": setting("engine.admission:_claim", nothing),
    "last batch": setting("db.backends.last_batch:LastBatch.on", nothing),
    "one statement": setting("engine.dispatch:start_in_one_statement", nothing),
    "shared prepare": setting(
        "db.backends.prepared:Session.by_name", lambda self, sql, params: [(sql, params)]
    ),
    "state changes": setting("workflows.large_states:MIN_SIZE", math.inf),
    "going on in memory": setting("worker.functions.running:can_go_on", nothing),
    "recent visits": setting("engine.claim:_add_recent_visits", nothing),
}


class Peer(plain.Peer):
    def connect(self) -> None:
        super().connect()
        if name := self.settings["without"]:
            SWITCHES[name]()
        options = dict(self.settings.get("step", {}))
        if limit := options.get("concurrency"):
            options["concurrency"] = queuety.Concurrency(limit)
        self.flow = queuety.workflow("workflow")
        for _ in range(STEPS):
            self.flow = self.flow.then(run_step, **options)

    def enqueue_bulk(self, kind: Kind, ids: range) -> None:
        if self.settings.get("function"):
            queuety_function.Peer.enqueue_bulk(self, kind, ids)
        else:
            super().enqueue_bulk(kind, ids)
