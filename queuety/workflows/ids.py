"""Workflow ids as users pass them."""

from queuety.exceptions import WorkflowNotFound
from queuety.text import brief


def as_workflow_id(value: object) -> int | None:
    """An id that a row could have. Digits from a URL or a form count as their number."""
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 30:
        value = int(value)
    if isinstance(value, int) and not isinstance(value, bool) and 0 < value < 2**63:
        return int(value)
    return None


def valid_id(value: object) -> int:
    if workflow_id := as_workflow_id(value):
        return workflow_id
    raise WorkflowNotFound(
        f"{brief(value)} is not a workflow's id. Pass the number that dispatch() returned."
    )


def not_found(workflow_id: int) -> WorkflowNotFound:
    return WorkflowNotFound(f"There is no workflow {workflow_id}.")
