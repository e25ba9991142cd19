"""queuety in the Django admin. For another site, call `queuety.admin.register(site)`."""

from django.contrib import admin

from queuety.admin.installation import DeadlinesAdmin, OverviewAdmin, QueueAdmin, WorkerAdmin
from queuety.admin.jobs import JobAdmin
from queuety.admin.schedules import ScheduleAdmin
from queuety.admin.workflows import WorkflowAdmin
from queuety.models import Deadlines, Job, Overview, Queue, Schedule, Worker, Workflow

__all__ = ["register"]


def register(site: admin.AdminSite) -> None:
    """Register all of queuety's pages with a site. They link to each other, so none is optional."""
    site.register(Overview, OverviewAdmin)
    site.register(Deadlines, DeadlinesAdmin)
    site.register(Workflow, WorkflowAdmin)
    site.register(Job, JobAdmin)
    site.register(Queue, QueueAdmin)
    site.register(Schedule, ScheduleAdmin)
    site.register(Worker, WorkerAdmin)


register(admin.site)
