"""Workflows that are written as ordinary `async def` functions. Each `await` is one step."""

from queuety.builders.awaitable import Compensation
from queuety.builders.awaited import (
    Decision,
    compensate,
    continue_as_new,
    first,
    gather,
    is_replaying,
    now,
    patched,
    random,
    set_state,
    sleep,
    sleep_until,
    uuid,
    wait_for_decision,
    wait_for_event,
    wait_for_signal,
)
from queuety.builders.functions import DurableWorkflow, workflow
from queuety.exceptions import StepFailed, TimedOut

__all__ = [
    "Compensation",
    "Decision",
    "DurableWorkflow",
    "StepFailed",
    "TimedOut",
    "compensate",
    "continue_as_new",
    "first",
    "gather",
    "is_replaying",
    "now",
    "patched",
    "random",
    "set_state",
    "sleep",
    "sleep_until",
    "uuid",
    "wait_for_decision",
    "wait_for_event",
    "wait_for_signal",
    "workflow",
]
