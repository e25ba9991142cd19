"""Whether the installation as a whole is doing its job."""

from collections.abc import Iterator
from datetime import timedelta

from django.db.models import Count, Exists, OuterRef, Q

from queuety import clock
from queuety.conf import settings
from queuety.db import database
from queuety.models import LogEvent, Worker, Workflow
from queuety.statuses import WAITING, WorkflowStatus


def workflows_by_status() -> dict[str, int]:
    rows = Workflow.objects.using(database().alias).values_list("status").annotate(count=Count("*"))
    return dict.fromkeys(map(str, WorkflowStatus), 0) | dict(rows)


def live_processes() -> int:
    db = database()
    cutoff = db.now() - timedelta(seconds=settings().worker_timeout)
    return Worker.objects.using(db.alias).filter(heartbeat_at__gte=cutoff).count()


def health_warnings() -> Iterator[str]:
    if deadlines_go_unchecked():
        yield (
            "Deadlines have passed, and nothing has checked them lately. Run manage.py "
            "queuety_work without --once, or add manage.py queuety deadlines check to cron."
        )


def deadlines_go_unchecked() -> bool:
    """Whether a workflow is left that two checks in a row should have expired."""
    cutoff = clock.now() - timedelta(seconds=2 * settings().deadline_check_interval)
    expirable = Q(status=WorkflowStatus.RUNNING, expires_while_waiting__in=(False, True)) | Q(
        status__in=WAITING, expires_while_waiting=True
    )
    # One that was just retried, resumed or signalled has not met a check yet.
    stirred = LogEvent.objects.filter(workflow=OuterRef("pk"), created_at__gt=cutoff)
    overdue = Workflow.objects.using(database().alias).filter(expirable, deadline_at__lte=cutoff)
    return overdue.filter(~Exists(stirred)).exists()
