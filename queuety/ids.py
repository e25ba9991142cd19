"""Ids of workflows and jobs, as users pass them."""

from queuety.exceptions import JobNotFound, WorkflowNotFound
from queuety.text import brief


def as_id(value: object) -> int | None:
    """An id that a row could have. Digits from a URL or a form count as their number."""
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 30:
        value = int(value)
    if isinstance(value, int) and not isinstance(value, bool) and 0 < value < 2**63:
        return int(value)
    return None


def no_workflow(given: object) -> WorkflowNotFound:
    return WorkflowNotFound(_explain("workflow", given))


def no_job(given: object) -> JobNotFound:
    return JobNotFound(_explain("job", given))


def _explain(noun: str, given: object) -> str:
    if row_id := as_id(given):
        return f"There is no {noun} {row_id}."
    return f"{brief(given)} is not a {noun}'s id. Pass the number that dispatch() returned."
