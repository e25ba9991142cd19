"""The processes that claim jobs. It can be imported before Django is set up."""

import json
from dataclasses import dataclass
from datetime import datetime, timedelta

from queuety.db import Database, activity
from queuety.db.workers import is_silent
from queuety.statuses import Lane

_DUTIES: dict[str | None, str] = {
    Lane.SHARED: "jobs",
    Lane.HOOKS: "hooks",
    Lane.ALONE: "a suspect job",
    None: "one batch",
}


@dataclass(frozen=True, slots=True)
class WorkerLine:
    id: int
    host: str
    pid: int
    runs: str
    #: None for all of them.
    queues: list[str] | None
    jobs: int
    started_at: datetime
    silent_for: timedelta
    is_alive: bool
    is_restarting: bool

    def serves(self, queue: str) -> bool:
        takes_jobs = self.runs in (_DUTIES[Lane.SHARED], _DUTIES[None])
        return self.is_alive and takes_jobs and (self.queues is None or queue in self.queues)


def worker_lines(db: Database) -> list[WorkerLine]:
    """Return a line for each process, in one query. `health.workers` adds the counts of jobs."""
    return [
        WorkerLine(
            id=beat.worker_id,
            host=beat.host,
            pid=beat.pid,
            runs=_DUTIES.get(beat.lane or None, str(beat.lane)),
            queues=[] if beat.lane == Lane.HOOKS else _queues(beat.queues),
            jobs=0,
            started_at=beat.started_at,
            silent_for=max(timedelta(0), beat.age),
            is_alive=not is_silent(beat.age, beat.timeout),
            is_restarting=beat.must_restart,
        )
        for beat in activity.heartbeats(db)
    ]


def _queues(stored: str) -> list[str] | None:
    try:
        listed = json.loads(stored)
        return None if listed is None else list(map(str, listed))
    except (TypeError, ValueError):  # The row is damaged.
        return []
