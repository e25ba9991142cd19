"""Django signals. All but `job_started` are sent after the commit. A receiver's error is logged.

Those of workflows have `workflow_id`, `name` and `error_message`, and those of jobs have `job_id`,
`handler`, `workflow_id`, `attempt` and `error_message`. All have `tenant`, which is None if there
is none. The sender is the model.
"""

from django.dispatch import Signal

workflow_completed = Signal()
workflow_failed = Signal()
workflow_cancelled = Signal()
workflow_deadline_exceeded = Signal()
workflow_overdue = Signal()
workflow_at_risk = Signal()

job_started = Signal()
job_completed = Signal()
job_failed = Signal()  # Sent for each failed attempt, whether or not it was the last.
job_buried = Signal()

#: The signals, by the names that webhooks use for them.
OUTCOMES = {
    "workflow.completed": workflow_completed,
    "workflow.failed": workflow_failed,
    "workflow.cancelled": workflow_cancelled,
    "workflow.deadline_exceeded": workflow_deadline_exceeded,
    "workflow.overdue": workflow_overdue,
    "workflow.at_risk": workflow_at_risk,
    "job.completed": job_completed,
    "job.failed": job_failed,
    "job.buried": job_buried,
}
