"""The public functions that change or signal workflows. They work in the caller's transaction."""

from collections.abc import Callable
from datetime import datetime
from uuid import UUID

from queuety import codec
from queuety.db import database, run_keys
from queuety.durations import Seconds, duration, positive, valid_moment
from queuety.engine import events
from queuety.engine.unit_of_work import apply
from queuety.exceptions import InvalidState
from queuety.jobs.keys import valid_key
from queuety.jobs.tenants import active_labels
from queuety.make_async import make_async
from queuety.validation import valid_name, valid_visit
from queuety.workflows import commands, compensation, deadlines
from queuety.workflows.context import WorkflowContext
from queuety.workflows.steps.waits import APPROVAL, INPUT, REJECTION

Command = Callable[[WorkflowContext], None]

#: Each waiter's history gets a copy of an event's data, and hundreds are written at once.
MAX_EVENT_BYTES = 256 * 2**10


def pause_workflow(id: int) -> None:
    """Pause a workflow. A running step finishes, and no other step starts until the resume.

    A workflow that has ended raises `InvalidTransition`.
    """
    apply(id, commands.pause)


def resume_workflow(id: int, extend_deadline: Seconds | None = None) -> None:
    """Resume a paused workflow. A wait or a delay keeps its original end time.

    The deadline does not move unless you pass `extend_deadline`.
    """
    _apply_with_time(id, extend_deadline, commands.check_resumable, commands.resume)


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
    _apply_with_time(id, extend_deadline, commands.check_retryable, commands.retry)


def _apply_with_time(id: int, given: Seconds | None, check: Command, command: Command) -> None:
    """Extend the deadline first, because a late run expires as soon as a command moves it."""
    more = None if given is None else positive(given, "extend_deadline")

    def extend_and_move(ctx: WorkflowContext) -> None:
        check(ctx)
        if more:
            deadlines.extend(ctx, more)
        command(ctx)

    apply(id, extend_and_move)


def signal(
    id: int,
    name: str,
    data: object = None,
    *,
    idempotency_key: str | int | UUID | None = None,
    step: str | None = None,
    visit: int | None = None,
) -> None:
    """Send a signal to a workflow. A signal that comes early is kept until a wait consumes it.

    If the run has had a signal with the `idempotency_key`, nothing happens, even after its end.

    The names `approval`, `rejection` and `input` are answers, and follow the rule of `approve`. So
    does any signal with a `step` or a `visit`. A workflow that has completed or been cancelled
    raises `InvalidTransition`.
    """
    name, encoded = valid_name(name, "A signal's name"), codec.encode(data, "the signal's data")
    number = valid_visit(visit)
    key = None if idempotency_key is None else valid_key(idempotency_key, "idempotency_key")

    def deliver(ctx: WorkflowContext) -> None:
        if key is None or run_keys.take_for_signal(ctx.rows.db, ctx.run.id, key, ctx.now):
            commands.deliver(ctx, name, encoded, step, number)

    apply(id, deliver)


def publish(key: str | int | UUID, data: object = None) -> bool:
    """Store an event for every run of the tenant that waits for its key, now or later.

    Return True, or False if the key has been published before, which changes nothing. The event
    commits with your transaction. A key has up to 1,000 characters, and the data up to 256 KiB.
    """
    key, encoded = valid_key(key, "An event's key"), codec.encode(data, "the event's data")
    if len(encoded) > MAX_EVENT_BYTES:
        raise InvalidState(
            f"Cannot store the event's data: it is over the limit of {MAX_EVENT_BYTES // 2**10} "
            "KiB. Keep large data in a file or a model, and pass its name or id."
        )
    return events.publish(database(), active_labels(), key, encoded)


def approve(
    id: int, data: object = None, *, step: str | None = None, visit: int | None = None
) -> None:
    """Approve a workflow that is at `wait_for_approval` or `wait_for_decision`.

    Pass the `visit` of the snapshot that the person saw, so that a double click cannot approve a
    later step. `step` names a waiting step that has not been answered before. With neither, only
    the workflow's first answer is accepted. Any other answer raises `InvalidTransition`. If the run
    has not reached its question yet, an answer that proves late is dropped and logged.
    """
    signal(id, APPROVAL, data, step=step, visit=visit)


def reject(
    id: int, data: object = None, *, step: str | None = None, visit: int | None = None
) -> None:
    """Reject a workflow that is at `wait_for_approval` or `wait_for_decision`.

    At `wait_for_approval` the workflow fails, with `data` as the reason. At `wait_for_decision` it
    continues. `step` and `visit` are as for `approve`.
    """
    signal(id, REJECTION, data, step=step, visit=visit)


def submit_input(
    id: int, data: object = None, *, step: str | None = None, visit: int | None = None
) -> None:
    """Send the data that a `wait_for_input` step waits for.

    `step` and `visit` are as for `approve`. With neither, only the workflow's first input is
    accepted, and it is kept if it comes early.
    """
    signal(id, INPUT, data, step=step, visit=visit)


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


def set_deadline(id: int, moment: datetime | None) -> None:
    """Move a workflow's deadline to an aware datetime, which may be earlier. None removes it.

    A workflow that has completed or been cancelled raises `InvalidTransition`.
    """
    deadline_at = None if moment is None else valid_moment(moment, "A deadline")
    apply(id, lambda ctx: deadlines.set_to(ctx, deadline_at))


apause_workflow = make_async(pause_workflow)
aresume_workflow = make_async(resume_workflow)
acancel_workflow = make_async(cancel_workflow)
aretry_workflow = make_async(retry_workflow)
asignal = make_async(signal)
apublish = make_async(publish)
aextend_deadline = make_async(extend_deadline)
aset_deadline = make_async(set_deadline)
aapprove = make_async(approve)
areject = make_async(reject)
asubmit_input = make_async(submit_input)
aretry_compensation = make_async(retry_compensation)
