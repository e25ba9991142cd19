"""When a run starts, if it was dispatched with a `run_at` in the future. No I/O.

The time is in the run's memo, and never changes. Until then the run is `running`, before its first
step, with a timer. So it takes signals, pauses and cancellations as it would between two steps.
"""

from contextlib import suppress
from datetime import datetime
from functools import partial

from queuety.db.records import WorkflowRecord
from queuety.exceptions import Mismatch
from queuety.workflows.engine_state import EngineState, first_visit_in


def with_run_at(memo: str | None, run_at: datetime) -> str | None:
    state = EngineState.read(memo)
    state.run_at = run_at.isoformat()
    return state.written()


def time_in(memo: str | None, name: str) -> datetime | None:
    """Return a time that a memo has. A damaged memo is reported when its run moves."""
    if memo and f'"{name}"' in memo:
        with suppress(Mismatch, ValueError):
            return datetime.fromisoformat(getattr(EngineState.read(memo), name))
    return None


run_at_in = partial(time_in, name="run_at")


def continued_at(memo: str | None) -> datetime | None:
    """Return when a durable function last continued as new."""
    return time_in(memo, "began_at") if first_visit_in(memo) else None


def pending_run_at(memo: str | None, now: datetime) -> datetime | None:
    """Return the `run_at` that a memo has, if that time has yet to come."""
    run_at = run_at_in(memo)
    return run_at if run_at and run_at > now else None


def start_of(run: WorkflowRecord) -> datetime:
    """Return the time from which a run's deadlines count."""
    return run_at_in(run.memo) or run.created_at
