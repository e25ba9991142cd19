"""What a supervisor and its children tell each other. Times are monotonic."""

from dataclasses import dataclass

from queuety.jobs.context import ClaimKey

# To a child


@dataclass(frozen=True, slots=True)
class Lease:
    """Its heartbeat is recorded, so nobody will take jobs that it claims before this time."""

    until: float


@dataclass(frozen=True, slots=True)
class Look:
    """There may be work."""


@dataclass(frozen=True, slots=True)
class Stop:
    by: float


@dataclass(frozen=True, slots=True)
class TimeOut:
    claim: ClaimKey


# To the supervisor


@dataclass(frozen=True, slots=True)
class Ready:
    """It has set Django up."""


@dataclass(frozen=True, slots=True)
class Timer:
    """When to time a handler out, or None once that is not needed.

    The supervisor keeps the time, because a handler that holds the GIL would stop any clock here.
    """

    claim: ClaimKey
    at: float | None


@dataclass(frozen=True, slots=True)
class Stalled:
    """How long its turns have stood still while its other threads could run."""

    seconds: float


@dataclass(frozen=True, slots=True)
class Retiring:
    """It claims no more, and should be replaced now."""

    by: float


@dataclass(frozen=True, slots=True)
class Leaving:
    """Its exit is deliberate."""
