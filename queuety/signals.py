"""Django signals. All but `job_started` are sent after the commit. A receiver's error is logged.

Those of workflows have `workflow_id`, `name` and `error_message`, and those of jobs have `job_id`,
`handler`, `workflow_id`, `attempt` and `error_message`. All have `tenant`, which is None if there
is none. The sender is the model.
"""

from django.dispatch import Signal

workflow_completed = Signal()
"""Sent when a workflow completes."""
workflow_failed = Signal()
"""Sent when a workflow fails for any reason, a missed deadline included."""
workflow_cancelled = Signal()
"""Sent when a workflow is cancelled."""
workflow_deadline_exceeded = Signal()
"""Sent when a workflow expires."""
workflow_overdue = Signal()
"""Sent when a workflow has passed its soft deadline."""
workflow_at_risk = Signal()
"""Sent when a workflow is forecast to miss its deadline, or waits past it."""
sla_missed = Signal()
"""Sent when an SLA of a workflow is missed. It also has `sla`, which is the SLA's name."""

job_started = Signal()
"""Sent in the handler's thread as each attempt starts."""
job_completed = Signal()
"""Sent when a job completes."""
job_failed = Signal()
"""Sent for each failed attempt, whether or not it was the last."""
job_buried = Signal()
"""Sent when a job has failed for good, or is cancelled."""

#: The signals, by the names that webhooks use for them.
OUTCOMES = {
    "workflow.completed": workflow_completed,
    "workflow.failed": workflow_failed,
    "workflow.cancelled": workflow_cancelled,
    "workflow.deadline_exceeded": workflow_deadline_exceeded,
    "workflow.overdue": workflow_overdue,
    "workflow.at_risk": workflow_at_risk,
    "sla.missed": sla_missed,
    "job.completed": job_completed,
    "job.failed": job_failed,
    "job.buried": job_buried,
}
