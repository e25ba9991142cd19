"""Whether the installation as a whole is doing its job."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from django.db.models import Count as CountRows
from django.db.models import Exists, OuterRef, Window
from django.db.models.functions import RowNumber

from queuety import clock
from queuety.conf import settings
from queuety.db import database, workflows
from queuety.db.metrics import Series
from queuety.models import Job, LogEvent, Tally, Workflow
from queuety.reports.counting import rows
from queuety.reports.worker_lines import WorkerLine, worker_lines

JOBS_SHOWN = 8
NO_WORKER = "No worker is alive. Start one with manage.py queuety_work."
UNCHECKED = (
    "Deadlines have passed, and nothing has checked them lately. Run manage.py queuety_work "
    "without --once, or add manage.py queuety deadlines check to cron."
)
MORE_THREADS = (
    "Jobs are waiting for threads whose handlers mostly wait too. Raise queuety_work's --threads, "
    "as far as your database, your memory and the services that they call allow."
)


@dataclass(frozen=True, slots=True)
class Checks:
    last_at: datetime | None
    expired: int


def workers() -> list[WorkerLine]:
    """Return a line for each process that claims jobs."""
    claimed = rows(Job).filter(worker_id__isnull=False).values_list("worker_id")
    held = dict(claimed.annotate(count=CountRows("*")).order_by("worker_id"))
    return [replace(line, jobs=held.get(line.id, 0)) for line in worker_lines(database())]


def jobs_by_worker() -> dict[int, list[Job]]:
    """Return the first few jobs that each process holds, oldest first."""
    place = Window(RowNumber(), partition_by="worker_id", order_by=["started_at", "pk"])
    claimed = rows(Job).filter(worker_id__isnull=False).only("handler", "worker_id")
    held = defaultdict[int, list[Job]](list)
    for job in claimed.annotate(place=place).filter(place__lte=JOBS_SHOWN).order_by("place"):
        held[job.worker_id or 0].append(job)
    return held


def deadline_checks() -> Checks:
    found = rows(Tally).filter(series=Series.EXPIRIES).values_list("updated_at", "count")
    return next((Checks(*row) for row in found), Checks(None, 0))


def warnings(processes: Sequence[WorkerLine], *, any_late: bool) -> Iterator[str]:
    if not any(each.is_alive for each in processes):
        yield NO_WORKER
    if any_late and deadlines_go_unchecked():
        yield UNCHECKED


def advice() -> list[str]:
    """Return what an operator could improve. Unlike a warning, this fails no check."""
    lately = clock.now() - timedelta(minutes=1)
    wanted = rows(Tally).filter(series=Series.THREADS_WANTED, updated_at__gt=lately)
    return [MORE_THREADS] if wanted.exists() else []


def deadlines_go_unchecked() -> bool:
    """Return whether a workflow is left that two checks in a row should have expired."""
    cutoff = clock.now() - timedelta(seconds=2 * settings().deadline_check_interval)
    overdue = rows(Workflow).filter(pk__in=workflows.nearest_deadlines(database(), cutoff, 100))
    # A workflow that was just retried, resumed or signalled has not met a check yet.
    changed_lately = LogEvent.objects.filter(workflow=OuterRef("pk"), created_at__gt=cutoff)
    return overdue.filter(~Exists(changed_lately)).exists()
