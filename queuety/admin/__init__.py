"""queuety in the Django admin. For another site: `site.register(Workflow, WorkflowAdmin)`."""

from django.contrib import admin

from queuety.admin.workflows import WorkflowAdmin
from queuety.models import Workflow

__all__ = ["WorkflowAdmin"]

admin.site.register(Workflow, WorkflowAdmin)
