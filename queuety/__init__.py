"""Durable workflows with deadlines, for Django. It can be imported before Django is set up."""

from queuety.exceptions import (
    Fail,
    InvalidContext,
    InvalidDefinition,
    InvalidState,
    InvalidTransition,
    InvalidValue,
    QueuetyError,
    WorkflowNotFound,
)
from queuety.jobs.context import Current, current
from queuety.jobs.handlers import step
from queuety.jobs.outcomes import RetryLater
from queuety.statuses import WorkflowStatus
from queuety.worker.once import acheck_deadlines, check_deadlines
from queuety.workflows.builder import WorkflowBuilder, workflow
from queuety.workflows.control import (
    acancel_workflow,
    aextend_deadline,
    apause_workflow,
    aresume_workflow,
    aretry_workflow,
    asignal,
    cancel_workflow,
    extend_deadline,
    pause_workflow,
    resume_workflow,
    retry_workflow,
    signal,
)
from queuety.workflows.status import WorkflowSnapshot, aworkflow_status, workflow_status

__all__ = [
    "Current",
    "Fail",
    "InvalidContext",
    "InvalidDefinition",
    "InvalidState",
    "InvalidTransition",
    "InvalidValue",
    "QueuetyError",
    "RetryLater",
    "WorkflowBuilder",
    "WorkflowNotFound",
    "WorkflowSnapshot",
    "WorkflowStatus",
    "acancel_workflow",
    "acheck_deadlines",
    "aextend_deadline",
    "apause_workflow",
    "aresume_workflow",
    "aretry_workflow",
    "asignal",
    "aworkflow_status",
    "cancel_workflow",
    "check_deadlines",
    "current",
    "extend_deadline",
    "pause_workflow",
    "resume_workflow",
    "retry_workflow",
    "signal",
    "step",
    "workflow",
    "workflow_status",
]
