"""The public functions that change one workflow. They work in the caller's transaction."""

from queuety import codec
from queuety.durations import Seconds, duration, positive
from queuety.engine.unit_of_work import apply
from queuety.exceptions import InvalidValue
from queuety.make_async import make_async
from queuety.text import brief
from queuety.validation import as_id, valid_name
from queuety.workflows import commands, compensation, deadlines
from queuety.workflows.context import WorkflowContext
from queuety.workflows.steps.waits import APPROVAL, INPUT, REJECTION


def pause_workflow(id: int) -> None:
    """Pause a workflow. A running step finishes, and no other step starts until the resume.

    A workflow that has ended raises `InvalidTransition`.
    """
    apply(id, commands.pause)


def resume_workflow(id: int) -> None:
    """Resume a paused workflow. A wait or a delay keeps its original end time."""
    apply(id, commands.resume)


def cancel_workflow(id: int) -> None:
    """Cancel a workflow for good, and run its compensations and its `on_cancel` hook.

    Its pending jobs are buried, and a running step is not interrupted. A workflow that has
    completed or been cancelled raises `InvalidTransition`.
    """
    apply(id, commands.cancel)


def retry_workflow(id: int, extend_deadline: Seconds | None = None) -> None:
    """Continue a failed workflow from the step that failed, with fresh attempts.

    The deadline does not move unless you pass `extend_deadline`. A workflow that has not failed, or
    has been compensated, raises `InvalidTransition`.
    """
    more = None if extend_deadline is None else positive(extend_deadline, "extend_deadline")

    def retry(ctx: WorkflowContext) -> None:
        commands.check_retryable(ctx)
        if more:
            deadlines.extend(ctx, more)
        commands.retry(ctx)

    apply(id, retry)


def signal(id: int, name: str, data: object = None) -> None:
    """Send a signal to a workflow. A signal that comes early is kept until a wait consumes it.

    A workflow that has completed or been cancelled raises `InvalidTransition`.
    """
    name, encoded = valid_name(name, "A signal's name"), codec.encode(data, "the signal's data")
    apply(id, lambda ctx: commands.deliver(ctx, name, encoded))


def approve(
    id: int, data: object = None, *, step: str | None = None, visit: int | None = None
) -> None:
    """Approve a workflow that is at `wait_for_approval` or `wait_for_decision`.

    Pass the `visit` of the snapshot that the person saw, so that a double click cannot approve a
    later step. `step` names a waiting step that has not been answered before. With neither, only
    the workflow's first answer is accepted. Any other answer raises `InvalidTransition`.
    """
    _answer(id, APPROVAL, data, step, visit)


def reject(
    id: int, data: object = None, *, step: str | None = None, visit: int | None = None
) -> None:
    """Reject a workflow that is at `wait_for_approval` or `wait_for_decision`.

    At `wait_for_approval` the workflow fails, with `data` as the reason. At `wait_for_decision` it
    continues. `step` and `visit` are as for `approve`.
    """
    _answer(id, REJECTION, data, step, visit)


def _answer(workflow_id: int, name: str, data: object, step: str | None, visit: object) -> None:
    encoded = codec.encode(data, "the answer's data")
    number = None if visit is None else _valid_visit(visit)
    apply(workflow_id, lambda ctx: commands.answer(ctx, name, encoded, step, number))


def _valid_visit(given: object) -> int:
    """Return the visit as a number. Like an id, it may come as text from a form or a URL."""
    number = 0 if given in (0, "0") and given is not False else as_id(given)
    if number is None:
        raise InvalidValue(f"visit must be the visit of a workflow's status, not {brief(given)}.")
    return number


def submit_input(id: int, data: object = None) -> None:
    """Send the data that a `wait_for_input` step waits for. Data that comes early is kept."""
    signal(id, INPUT, data)


def retry_compensation(id: int) -> None:
    """Run a buried compensation again, and then the rest of the chain."""
    apply(id, compensation.retry_compensation)


def extend_deadline(
    id: int, seconds: Seconds = 0, minutes: float = 0, hours: float = 0, days: float = 0
) -> None:
    """Give a workflow more time, or give it a deadline if it has none.

    The duration is added to the old deadline, or to the present if that deadline has passed.
    """
    more = duration(seconds, minutes, hours, days)
    apply(id, lambda ctx: deadlines.extend(ctx, more))


apause_workflow = make_async(pause_workflow)
aresume_workflow = make_async(resume_workflow)
acancel_workflow = make_async(cancel_workflow)
aretry_workflow = make_async(retry_workflow)
asignal = make_async(signal)
aextend_deadline = make_async(extend_deadline)
aapprove = make_async(approve)
areject = make_async(reject)
asubmit_input = make_async(submit_input)
aretry_compensation = make_async(retry_compensation)
