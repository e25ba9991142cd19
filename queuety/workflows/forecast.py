"""When a run is expected to end, judging by the latest completed runs of its workflow. No I/O."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from statistics import median
from typing import NamedTuple

from queuety import codec
from queuety.db.records import WorkflowRecord
from queuety.exceptions import Mismatch
from queuety.statuses import ACTIVE, WorkflowStatus
from queuety.workflows.definition import Definition
from queuety.workflows.engine_state import EngineState

MIN_RUNS = 20
MAX_RUNS = 100
#: Of a longer run, this many evenly spaced visits are kept.
MAX_VISITS = 40
#: How many visits must have lasted longer than the current one, to say how such visits end.
MIN_LONGER = 5


class Sample(NamedTuple):
    """One visit of a completed run."""

    name: str
    visit: int
    seconds: float
    #: The seconds from its end to the end of the run.
    rest: float


def thinned(samples: list[Sample]) -> list[Sample]:
    return samples[:: -(-len(samples) // MAX_VISITS) or 1]


def horizon_of(runs: Sequence[Sequence[Sample]]) -> float:
    """Return how long all but the slowest runs took, or 0 if they are too few for a forecast."""
    lengths = sorted(max(each[2] + each[3] for each in run) for run in runs if run)
    return lengths[len(lengths) * 19 // 20] if len(lengths) >= MIN_RUNS else 0


class _Step:
    """The visits that are like one another."""

    def __init__(self, samples: list[Sample]) -> None:
        self._samples = sorted(samples, key=lambda each: each.seconds)
        self._lengths = [each.seconds for each in self._samples]
        self._totals: dict[int, float] = {}
        self.rest = median(each.rest for each in samples)

    def seconds_left(self, elapsed: float) -> float:
        """Judge by the visits that lasted longer than this one has so far.

        Runs that expired are not among them, so a slow visit is taken to need the usual rest too.
        """
        first = bisect_right(self._lengths, elapsed)
        if len(self._lengths) - first < MIN_LONGER:
            return self.rest
        if first not in self._totals:
            self._totals[first] = median(s.seconds + s.rest for s in self._samples[first:])
        return max(self.rest, self._totals[first] - elapsed)


class History:
    def __init__(self, runs: Sequence[Sequence[Sample]]) -> None:
        alike = defaultdict[tuple[str | None, int | None], list[Sample]](list)
        run_numbers = defaultdict[tuple[str | None, int | None], set[int]](set)
        for number, run in enumerate(runs):
            for each in run:
                for key in ((each.name, each.visit), (each.name, None), (None, each.visit)):
                    alike[key].append(each)
                    run_numbers[key].add(number)
        self._steps = {k: _Step(v) for k, v in alike.items() if len(run_numbers[k]) >= MIN_RUNS}

    def step(self, name: str | None, visit: int) -> _Step | None:
        """Prefer runs that were at the step on the same visit, to tell a loop's rounds apart."""
        return self._steps.get((name, visit)) or (self._steps.get((name, None)) if name else None)


@lru_cache(maxsize=64)
def read_history(text: str) -> History:
    return History(read_runs(text))


def read_runs(text: str) -> list[list[Sample]]:
    """A damaged row counts as no history, and the next runs to complete replace it."""
    try:
        return [
            [Sample(str(a), int(b), float(c), float(d)) for a, b, c, d in run]
            for run in codec.load(text)
        ]
    except (TypeError, ValueError):
        return []


def expected_at(
    run: WorkflowRecord, definition: Definition, history: History, now: datetime
) -> datetime | None:
    """Return when an unfinished run should end, or None if there is nothing to judge by."""
    step = definition.current_step(run.step_index, run.memo)
    if not (step and run.deadline_at and run.status in ACTIVE):
        return None
    # A function that is choosing its next step does not say which that is.
    like = history.step(None if step.function else step.name, run.visit)
    if held_until := _held_until(run, now):
        if like:  # A run that waits for its `run_at` has all of its first step to come.
            left = like.rest if run.step_started_at else like.seconds_left(0)
            return held_until + timedelta(seconds=left)
        return held_until if held_until > run.deadline_at else None
    if not like:
        return None
    elapsed = (now - (run.step_started_at or now)).total_seconds()
    return now + timedelta(seconds=like.seconds_left(elapsed))


def _held_until(run: WorkflowRecord, now: datetime) -> datetime | None:
    """Return the time before which the current step cannot end, if that is known."""
    if run.status is not WorkflowStatus.RUNNING:
        return None
    until = run.wake_at
    if run.memo and "held_until" in run.memo:
        with suppress(Mismatch, ValueError):  # A damaged memo is reported when the run moves.
            visit, at = EngineState.read(run.memo).held_until
            until = datetime.fromisoformat(at) if visit == run.visit else until
    return until if until and until > now else None
