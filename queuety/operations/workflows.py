"""What an operator can do to a workflow."""

from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import Any

import queuety
from queuety import durations
from queuety.builders import registry
from queuety.control import edits
from queuety.control.history import checkpoint_after, state_to_copy
from queuety.db import database, workflows
from queuety.db.tables import WORKFLOWS
from queuety.engine.unit_of_work import apply
from queuety.masking import masked
from queuety.models import LogEvent, Workflow
from queuety.operations.base import Check, Needless, Refused, Result, Target
from queuety.reports import listing
from queuety.reports.counting import rows
from queuety.reports.endings import was_compensated
from queuety.reports.workflow import WorkflowReport
from queuety.statuses import ENDED, FINAL, Event, SlaStatus, WorkflowStatus
from queuety.text import brief
from queuety.workflows.calendars import length_of
from queuety.workflows.context import WorkflowContext
from queuety.workflows.slas import SAME_CALENDAR, Call, Verb, apply_from_outside
from queuety.workflows.steps.waits import APPROVAL, QUESTIONS, REJECTION

WORKFLOW = Target(Workflow, listing.find_workflow)
operation = WORKFLOW.operation

_UP_TO_DATE = Needless("it has the deployed version")


def _not_if(statuses: Collection[str]) -> Check:
    return lambda run: f"its status is {run.status}" if run.status in statuses else None


def _if_compensated(run: Workflow) -> str | None:
    return "its compensation has begun" if was_compensated(run) else None


def _if_paused(run: Workflow) -> str | None:
    return Needless("it is paused already") if run.status == WorkflowStatus.PAUSED else None


def _if_not_paused(run: Workflow) -> str | None:
    return None if run.status == WorkflowStatus.PAUSED else Needless("it is not paused")


def _if_no_deadline(run: Workflow) -> str | None:
    return None if run.deadline_at else "it has no deadline"


def _if_no_slas(run: Workflow) -> str | None:
    return None if run.has_slas else "it has no SLA"


def _if_not_asking(run: Workflow) -> str | None:
    step = listing.current_step(run)
    is_asking = (
        step
        and step.is_waiting(WORKFLOWS.record_of(run))
        and step.takes_answers
        and not step.events
    )
    return None if is_asking else "it is not waiting for an answer"


def _if_up_to_date(run: Workflow) -> str | None:
    if (current := registry.current_digest(run.name)) is None:
        return "no workflow is registered under its name"
    # A function's code can change although its definition does not.
    is_same = current == run.definition_digest and not registry.find(run.name).draft.function
    return _UP_TO_DATE if is_same else None


_CAN_GO_ON = (_not_if(FINAL), _if_compensated)


def _move(run: Workflow, move: Callable[[timedelta | None], object], more: Any) -> Result:
    """Let a run go on, with any more time. The result says if it will not go on after all."""
    move(more if run.deadline_at else None)  # More time must not give a run its first deadline.
    now = listing.find_workflow(run.pk)
    if listing.is_late(now):
        return Result("its deadline has passed. Without more time, it fails instead of going on")
    if now.status == WorkflowStatus.FAILED and now.finished_at != run.finished_at:
        return Result(f"it has failed: {masked(now.error_message or '').removesuffix('.')}")
    return Result()


def _send(
    send: Callable[..., None], run: Workflow, name: str, data: object, more: Any, **where: Any
) -> Result:
    def extend_and_send(more: timedelta | None) -> None:
        if more:
            queuety.extend_deadline(run.pk, more)
        send(run.pk, name, data, **where)

    result = _move(run, extend_and_send, more)
    now = listing.find_workflow(run.pk)
    if now.unread_signals > run.unread_signals:
        why = WorkflowReport(now).why or f"Its status is {now.status}."
        result.caveat = f"no wait has ended, so {name!r} is kept for later. {why.removesuffix('.')}"
    elif name == REJECTION and now.status == WorkflowStatus.FAILED:
        result.caveat = ""
    result.answered = run.visit if name in QUESTIONS[APPROVAL] else None
    return result


@operation("retried", _not_if(set(WorkflowStatus) - {WorkflowStatus.FAILED}), _if_compensated)
def retry(run: Workflow, more: timedelta | None = None) -> Result:
    """Run a failed workflow on from its failed step."""
    return _move(run, lambda more: queuety.retry_workflow(run.pk, more), more)


@operation("approved", *_CAN_GO_ON, in_bulk=[_if_not_asking])
def approve(
    run: Workflow, data: object = None, more: Any = None, reason: str = "", **where: Any
) -> Result:
    """Approve a workflow. Any answer after its first needs --visit or --step."""
    return _send(queuety.signal, run, APPROVAL, data, more, **where)


@operation("rejected", *_CAN_GO_ON, in_bulk=[_if_not_asking])
def reject(
    run: Workflow, data: object = None, more: Any = None, reason: str = "", **where: Any
) -> Result:
    """Reject a workflow. Any answer after its first needs --visit or --step."""
    return _send(queuety.signal, run, REJECTION, reason or data, more, **where)


@operation("signalled", *_CAN_GO_ON)
def signal(run: Workflow, name: str, data: object = None, more: Any = None, **where: Any) -> Result:
    """Send a signal to a workflow. The signal `input` answers a wait_for_input."""
    return _send(queuety.signal, run, name, data, more, **where)


@operation("sent the event", *_CAN_GO_ON)
def event(run: Workflow, event: str, data: object = None, more: Any = None, **where: Any) -> Result:
    """Send an event to a state machine."""
    return _send(queuety.machine_event, run, event, data, more, **where)


@operation("given its event", *_CAN_GO_ON)
def publish(run: Workflow, key: str, given: object = None, more: Any = None) -> Result:
    """Publish an event that a workflow is waiting for, for all the runs of its tenant."""
    if key not in WorkflowReport(run).awaited_events:
        raise Refused(f"it is not waiting for the event {key!r}")

    def extend_and_publish(more: timedelta | None) -> None:
        if more:
            queuety.extend_deadline(run.pk, more)
        with queuety.tenant(run.tenant):
            if not queuety.publish(key, given):
                raise Refused("that event has been published already")

    return _move(run, extend_and_publish, more)


@operation("paused", _not_if(ENDED), _if_paused)
def pause(run: Workflow) -> None:
    """Let a running step finish, and start no other step until the resume."""
    queuety.pause_workflow(run.pk)


@operation("resumed", _not_if(ENDED), _if_not_paused)
def resume(run: Workflow, more: timedelta | None = None) -> Result:
    """Go on from a pause. A wait or delay continues where it was."""
    return _move(run, lambda more: queuety.resume_workflow(run.pk, more), more)


@operation("given more time", *_CAN_GO_ON, _if_no_deadline)
def extend(run: Workflow, more: timedelta) -> Result:
    """Move a workflow's deadline."""
    queuety.extend_deadline(run.pk, more)
    has_failed = run.status == WorkflowStatus.FAILED
    return Result("it has failed, and goes on only if it is retried" if has_failed else "")


@operation("given a new goal", _not_if(FINAL), _if_no_slas)
def goal(run: Workflow, sla: str, goal: str, reason: str) -> Result:
    """Change the goal of an SLA. The time that its clock has used counts."""
    parts = durations.parse_parts(goal)

    def change(ctx: WorkflowContext) -> Result:
        if not (clock := ctx.clocks.get(sla)) or clock.row.ended_at:
            raise Refused(f"it has no open clock for the SLA {brief(sla)}")
        wanted = length_of(clock.calendar, *parts)
        apply_from_outside(ctx, Call(Verb.CHANGE, sla, "", [parts, SAME_CALENDAR]))
        if clock.row.status is SlaStatus.MISSED:
            return Result("the SLA has been missed, and a miss is final")
        return Result("" if clock.goal == wanted else "it is shown only once the run has caught up")

    if not reason.strip():
        raise Refused("no reason was given")
    return apply(run.pk, change)


@operation("rewound", _if_compensated)
def rewind(run: Workflow, step: str, more: timedelta | None = None) -> Result:
    """Restore the state after a step, and run on from the next."""
    visit = checkpoint_after(database(), WORKFLOWS.record_of(run), step).visit.visit
    if visit >= WorkflowReport(run).last_visit:
        raise Refused(f"it ended after {step!r}, so nothing would run again")
    return _move(run, lambda more: queuety.rewind_workflow(run.pk, step, more), more)


# A function is replayed first, and the project's code must not run under the lock.
@operation("upgraded", *_CAN_GO_ON, _if_up_to_date, locks_first=False)
def upgrade(run: Workflow) -> None:
    """Move a run to the version that this code registers, and accept a function's new arguments."""
    events = rows(LogEvent).filter(workflow=run).order_by("-id")
    before = events.values_list("pk", flat=True).first() or 0
    registry.find(run.name).upgrade(run.pk)
    # If another operator was quicker, their note follows the latest upgrade.
    since = events.filter(pk__gt=before, event__in=(Event.WORKFLOW_UPGRADED, Event.OPERATOR_ACTED))
    if since.values_list("event", flat=True).first() != Event.WORKFLOW_UPGRADED:
        raise Refused(_UP_TO_DATE)


# Artifacts are copied first, and the lock would delay an expiry.
@operation("forked", locks_first=False)
def fork(run: Workflow, step: str | None = None, changes: Sequence[edits.Change] = ()) -> Result:
    """Start an independent copy, and print its id."""
    stored, edited = workflows.find(db := database(), run.pk), None
    if changes:
        edited = edits.changed(state_to_copy(db, stored, step), changes)
    copy = queuety.fork_workflow(run.pk, step, edited)
    if changes and listing.find_workflow(run.pk).visit != stored.visit:  # It is locked only now.
        raise Refused("it has moved on while its state was being changed. Pause it first")
    return Result(made=("workflow", copy))


@operation("cancelled", _not_if(FINAL))
def cancel(run: Workflow) -> None:
    """Cancel a workflow for good, and run its compensations and its on_cancel hook."""
    queuety.cancel_workflow(run.pk)
