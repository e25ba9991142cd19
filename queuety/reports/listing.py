"""Finding workflows and jobs. Each filter reads an index, or a bounded range of the table."""

from collections.abc import Callable, Collection
from datetime import datetime

from django.db.models import Exists, OuterRef, Q, QuerySet, Value
from django.db.models.functions import Concat

from queuety import clock, undocumented
from queuety.db import database, risks
from queuety.db.metrics import ALWAYS
from queuety.db.tables import JOBS, WORKFLOWS
from queuety.engine.definitions import definition_of
from queuety.jobs.blocking import is_blocked
from queuety.jobs.lifecycle import is_cancelled
from queuety.models import Dismissal, Job, Workflow
from queuety.models.job import IN_LINE
from queuety.reports import counting
from queuety.reports.counting import Count, Excerpt, of_tenant, rows
from queuety.statuses import (
    CANCELLATIONS,
    DISMISSIBLE,
    HOOKS,
    UNFINISHED,
    JobStatus,
    Lane,
    Role,
    WorkflowStatus,
)
from queuety.validation import as_id, no_job, no_workflow
from queuety.workflows.definition import Definition
from queuety.workflows.steps.base import Step

MAX_COUNTED = 200_000
#: Reading this many rows by their ids is quick.
FEW = 20_000
#: A filter on jobs that no index serves looks at this many of the newest.
NEWEST_JOBS = 100_000


Workflows = QuerySet[Workflow]
Jobs = QuerySet[Job]


def workflows() -> Workflows:
    return rows(Workflow).defer("encoded_state", "state_changes", "context")


def find_workflow(given_id: object, lock: bool = False) -> Workflow:
    found = workflows().filter(pk=as_id(given_id) or 0)
    if workflow := (found.select_for_update() if lock else found).first():
        return workflow
    raise no_workflow(given_id)


def definition(workflow: Workflow) -> Definition | None:
    """Return a workflow's definition, or None if this version cannot read it."""
    try:
        return definition_of(database(), workflow.definition_digest)
    except Exception:
        return None


def current_step(workflow: Workflow) -> Step | None:
    found = definition(workflow)
    return found.current_step(workflow.step_index, workflow.memo) if found else None


def step_name(workflow: Workflow) -> str | None:
    return step.name if (step := current_step(workflow)) else None


def workflow_names() -> list[str]:
    return database().distinct(WORKFLOWS.name, "queuety_workflow_name", "name")


def workflows_by_status(*, exact: bool = False) -> dict[str, Count]:
    most = None if exact else MAX_COUNTED
    return {
        str(status): Count.of(rows(Workflow).filter(status=status), most, "id")
        for status in WorkflowStatus
    }


def named(found: Workflows, name: str) -> Workflows:
    """Keep the workflows of one name.

    No index has a name with anything else, and SQLite does not know which of two is the smaller.
    """
    if not undocumented.is_filtered(found):
        return found.filter(name=name)
    if Count.of(ids := rows(Workflow).filter(name=name).values("pk"), FEW, "id").is_exact:
        return found.filter(pk__in=ids)
    return found.alias(unindexed_name=Concat("name", Value(""))).filter(unindexed_name=name)


def missed_deadline(found: Workflows) -> Workflows:
    ended = (WorkflowStatus.FAILED, WorkflowStatus.CANCELLED)
    return found.filter(status__in=ended, deadline_exceeded=True)


def due_between(found: Workflows, after: datetime, by: datetime) -> Workflows:
    """Keep the unfinished workflows whose deadlines are in this time."""
    found = found.filter(status__in=sorted(UNFINISHED), expires_while_waiting__in=(False, True))
    return found.filter(deadline_at__gt=after, deadline_at__lte=by)


def past_deadline(found: Workflows) -> Workflows:
    return due_between(found, ALWAYS, clock.now())


def is_late(workflow: Workflow) -> bool:
    """Return whether `past_deadline` would keep this workflow."""
    deadline_at = workflow.deadline_at
    return workflow.status in UNFINISHED and deadline_at is not None and deadline_at <= clock.now()


def first_due(
    after: datetime, by: datetime, count: int, tenant: str | None = None
) -> Excerpt[Workflow]:
    """Return those of `due_between` whose deadlines are earliest."""
    ids = risks.due_between(database(), after, by, count + 1, tenant)
    found = list(workflows().filter(pk__in=ids).order_by("deadline_at", "id")[: count + 1])
    every = due_between(of_tenant(workflows(), tenant), after, by)
    total = count_due(every, counting.MAX_COUNTED) if found[count:] else None
    return Excerpt.of(found, count, total)


def count_due(found: Workflows, most: int | None) -> Count:
    return Count.of(found, most, "status", "expires_while_waiting", "deadline_at")


def jobs() -> Jobs:
    return rows(Job).defer("payload", "arguments", "result", "context", "attempt_log")


def find_job(given_id: object) -> Job:
    if job := jobs().filter(pk=as_id(given_id) or 0).first():
        return job
    raise no_job(given_id)


def reported(found: Jobs, roles: Collection[Role]) -> Jobs:
    """Keep the buried jobs that nobody has dismissed, in the order of the index that has them."""
    dismissed = Dismissal.objects.filter(job=OuterRef("pk"), failed_at=OuterRef("finished_at"))
    return _buried(found, roles).filter(~Exists(dismissed)).order_by("-role", "-finished_at")


def is_dismissed(job: Job) -> bool:
    if job.status != JobStatus.BURIED or job.role not in DISMISSIBLE:
        return False
    return rows(Dismissal).filter(job=job.pk, failed_at=job.finished_at).exists()


def _buried(found: Jobs, roles: Collection[Role] = tuple(Role)) -> Jobs:
    buried = found.filter(status=JobStatus.BURIED, role__in=roles, finished_at__isnull=False)
    return buried.order_by("-finished_at")


#: `lifecycle.is_cancelled`, as a condition on buried jobs.
CANCELLED = Q(error_message__in=CANCELLATIONS) | Q(role=Role.STEP, attempts=0)

#: Where a job can be, with the order of the index that holds those jobs.
JOB_PLACES: dict[str, Callable[[Jobs], Jobs]] = {
    "ready": lambda found: found.filter(ready__in=[True]).order_by(
        "ready", "lane", "queue", *IN_LINE
    ),
    "scheduled": lambda found: found.filter(wake_at__isnull=False).order_by("wake_at"),
    "blocked": lambda found: found.filter(gate__lt=0).order_by("gate", *IN_LINE),
    "limited": lambda found: found.filter(gate__gt=0).order_by("gate", *IN_LINE),
    "processing": lambda found: found.filter(
        worker_id__isnull=False, status=JobStatus.PROCESSING
    ).order_by("worker_id"),
    "buried": lambda found: _buried(found).exclude(CANCELLED),
    "cancelled": lambda found: _buried(found).filter(CANCELLED),
    "failed_hook": lambda found: reported(found, HOOKS),
    "failed_compensation": lambda found: reported(found, [Role.COMPENSATION]),
    "completed": lambda found: found.filter(status=JobStatus.COMPLETED).order_by("-id"),
}


def place_of(job: Job) -> str:
    if is_cancelled(JOBS.record_of(job)):
        return "cancelled"
    if job.status != JobStatus.PENDING:
        return str(job.status)
    if is_blocked(job.gate):
        return "blocked"
    return (
        "ready" if job.ready else "scheduled" if job.wake_at else "limited" if job.gate else "held"
    )


def ready_on(ready: Jobs, queue: str) -> Jobs:
    return ready.filter(lane=Lane.SHARED, queue=queue).order_by(*IN_LINE)


def newest_job_id() -> int:
    return database().newest_id(JOBS)


def among_the_newest(found: Jobs) -> Jobs:
    return found.filter(pk__gt=newest_job_id() - NEWEST_JOBS)


def jobs_held_back(*, exact: bool = False) -> dict[str, Count]:
    most = None if exact else MAX_COUNTED // 2
    return {
        "scheduled": Count.of(rows(Job).filter(wake_at__isnull=False), most, "wake_at"),
        "limited": Count.of(rows(Job).filter(gate__gt=0), most, "gate"),
        "blocked": Count.of(rows(Job).filter(gate__lt=0), most, "gate"),
    }
