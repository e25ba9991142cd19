"""The depth and the status of each queue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import Count as CountRows

from queuety import clock
from queuety.batched import batched
from queuety.db import database
from queuety.db import queues as stored
from queuety.db.metrics import Series
from queuety.jobs.options import DEFAULT_QUEUE
from queuety.models import Job, Queue, Tally
from queuety.reports.counting import Count, rows
from queuety.reports.worker_lines import WorkerLine
from queuety.statuses import HOOK_QUEUE, JobStatus
from queuety.text import spell_span

#: Shared between the queues, so that a page takes no longer for a deeper backlog.
MAX_COUNTED = 200_000
QUEUES_AT_ONCE = 200


@dataclass(frozen=True, slots=True)
class QueueLine:
    name: str
    ready: Count
    oldest_wait: timedelta | None
    processing: int
    workers: int
    is_paused: bool


def names() -> set[str]:
    """Return the queues that have jobs ready, or have had jobs lately."""
    latest = rows(Job).order_by("-id").values_list("queue", flat=True)[:1000]
    used = rows(Tally).filter(series=Series.QUEUES).values_list("handler", flat=True)
    with_jobs = stored.names_with_jobs_ready(database())
    return {DEFAULT_QUEUE, *with_jobs, *latest, *used} - {HOOK_QUEUE}


def queues(workers: Sequence[WorkerLine], *, exact: bool = False) -> list[QueueLine]:
    db, now = database(), clock.now()
    paused = dict(rows(Queue).values_list("name", "paused"))
    claimed = rows(Job).filter(worker_id__isnull=False, status=JobStatus.PROCESSING)
    processing = dict(claimed.values_list("queue").annotate(count=CountRows("*")))
    known = sorted(names())
    most = None if exact else max(1000, MAX_COUNTED // max(1, len(known)) // 1000 * 1000)
    backlogs: dict[str, tuple[int, datetime | None]] = {}
    for some in batched(known, QUEUES_AT_ONCE):
        backlogs |= dict(zip(some, stored.backlogs(db, some, most and most + 1), strict=True))
    served = (name for worker in workers for name in worker.queues or ())
    lines = []
    for name in sorted({*known, *paused, *processing, *served} - {HOOK_QUEUE}):
        ready, oldest = backlogs.get(name, (0, None))
        is_paused = paused.get(name, False)
        wait = max(timedelta(0), now - oldest) if oldest else None
        counts = processing.get(name, 0), sum(worker.serves(name) for worker in workers)
        lines.append(QueueLine(name, Count.within(ready, most), wait, *counts, is_paused))
    return lines


def warnings(lines: Sequence[QueueLine], longest_wait: timedelta) -> Iterator[str]:
    for line in (each for each in lines if each.ready and not each.is_paused):
        waited = line.oldest_wait or timedelta(0)
        if not line.workers:
            yield f"No live worker serves queue {line.name!r}, where {_ready(line)}."
        elif waited > longest_wait:
            yield f"A job on queue {line.name!r} has waited {spell_span(waited)}."


def pauses(lines: Sequence[QueueLine]) -> list[str]:
    """Return the pauses that hold jobs up. Someone chose each, so they fail no check."""
    held = (line for line in lines if line.ready and line.is_paused)
    return [f"Queue {line.name!r} is paused, and {_ready(line)} on it." for line in held]


def _ready(line: QueueLine) -> str:
    return "1 job is ready" if line.ready == 1 else f"{line.ready} jobs are ready"
