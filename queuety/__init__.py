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
    aapprove,
    acancel_workflow,
    aextend_deadline,
    apause_workflow,
    approve,
    areject,
    aresume_workflow,
    aretry_compensation,
    aretry_workflow,
    asignal,
    asubmit_input,
    cancel_workflow,
    extend_deadline,
    pause_workflow,
    reject,
    resume_workflow,
    retry_compensation,
    retry_workflow,
    signal,
    submit_input,
)
from queuety.workflows.registry import adispatch, dispatch
from queuety.workflows.status import WorkflowSnapshot, aworkflow_status, workflow_status
from queuety.workflows.steps.base import END

__all__ = [
    "END",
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
    "aapprove",
    "acancel_workflow",
    "acheck_deadlines",
    "adispatch",
    "aextend_deadline",
    "apause_workflow",
    "approve",
    "areject",
    "aresume_workflow",
    "aretry_compensation",
    "aretry_workflow",
    "asignal",
    "asubmit_input",
    "aworkflow_status",
    "cancel_workflow",
    "check_deadlines",
    "current",
    "dispatch",
    "extend_deadline",
    "pause_workflow",
    "reject",
    "resume_workflow",
    "retry_compensation",
    "retry_workflow",
    "signal",
    "step",
    "submit_input",
    "workflow",
    "workflow_status",
]
