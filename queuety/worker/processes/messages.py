"""What a worker's processes tell each other. Times are monotonic."""

import time
from collections.abc import Sequence
from datetime import datetime
from enum import Enum, auto
from typing import Any, NamedTuple

from queuety.conf import settings
from queuety.db.records import JobRecord
from queuety.db.workers import WorkerRecord
from queuety.engine.recovery import ProcessExit
from queuety.statuses import Lane


class Notice(Enum):
    """The messages that carry nothing."""

    READY = auto()  # A worker process has started.
    LEAVING = auto()  # A child is about to exit on purpose.
    #: A worker process has released the blocked jobs that it can run. Once every process has, the
    #: supervisor passes this on, and a drain may end.
    CAUGHT_UP = auto()
    DRAINED = auto()  # Nothing is due or claimed.
    LOGGED = auto()  # The project's logging handlers have had one more record.
    AWAITING = auto()  # The handler is async, so it need not count against `--threads`.


# Between the supervisor and any child


class Stop(NamedTuple):
    """Tells a process to take no more work, and to exit by this time."""

    by: float


class Stalled(NamedTuple):
    """Says how long the process's main loop has been stuck while its other threads could run."""

    seconds: float


# Between the supervisor and a worker process


class Lease(NamedTuple):
    """Says that a heartbeat is recorded, so nobody will take jobs claimed before this time."""

    until: float
    clock_offset: float | None


class Poll(NamedTuple):
    """Says that a lane may have work. The maintenance process sends this too."""

    lane: Lane


class Retiring(NamedTuple):
    """Says that the process claims no more, and should be replaced now."""

    by: float


class StartHandlerProcess(NamedTuple):
    """Asks for a handler process on the link that is attached."""

    number: int


class HandlerProcessEnded(NamedTuple):
    """Says that a handler process is gone. Without a `process_exit`, it could not be started."""

    number: int
    process_exit: ProcessExit | None


# Between the supervisor and the maintenance process


class Beat(NamedTuple):
    """Asks for one heartbeat. Heartbeats therefore stop if either of the two processes freezes."""

    workers: Sequence[WorkerRecord]


class Watch(NamedTuple):
    """Lists the processes to kill if they outlive the supervisor."""

    pids: Sequence[int]


class Heartbeat(NamedTuple):
    """Says that a heartbeat is recorded."""

    at: float
    worker_ids: frozenset[int]
    unbroken_since: float
    #: The worker processes that an operator wants replaced.
    restarting: frozenset[int] = frozenset()
    #: The value of `clock.offset` that follows the database's clock.
    clock_offset: float | None = None

    @property
    def is_recent(self) -> bool:
        return time.monotonic() - self.at < settings().worker_timeout / 2


class Freed(NamedTuple):
    """Says that a worker process which has gone holds no more jobs."""

    worker_id: int


# Between the supervisor and the process that logs for it


class Log(NamedTuple):
    """Carries a log record. Error trackers group by the template, so it is not filled in."""

    level: int
    path: str
    line: int
    template: str
    args: Any


# Between a worker process and its handler processes.


class Run(NamedTuple):
    """Carries a claim."""

    job: JobRecord
    state: str
    deadline_at: datetime | None
    start_by: float
    is_probe: bool
    clock_offset: float | None


class Ended(NamedTuple):
    """Answers a `Run` with the outcome but not its job, and says whether the process then exits."""

    outcome: tuple[Any, ...]
    is_last: bool


class ClaimChanged(NamedTuple):
    """Carries what `queuety.current()` reports about the running job."""

    unwanted: bool
    stopping: bool
    deadline_at: datetime | None


class ProgressMade(NamedTuple):
    report: tuple[float, float | None, str]
