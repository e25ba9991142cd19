"""A state machine that tests share."""

import queuety
from tests.support.handlers import count


def has_owner(state):
    return bool(state.get("owner"))


def triage(state):
    return count(state) | {"_event": state.get("then")}


ticket = (
    queuety.machine("ticket")
    .state("open")
    .on("assign", "working", guard=has_owner)
    .on("drop", "dropped")
    .state("working", action=triage)
    .on("close", "done")
    .on("release", "open")
    .state("done", action=count, final=True)
    .state("dropped", final=True)
)
