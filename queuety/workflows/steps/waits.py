"""Steps that wait for a time, signals, an event or other workflows. They cost no job."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from queuety import codec
from queuety.db import workflows
from queuety.db.records import UNSAVED, EventWaitRecord, SignalRecord, WorkflowOutcome
from queuety.durations import valid_moment
from queuety.exceptions import InvalidValue
from queuety.jobs.keys import valid_key
from queuety.jobs.tenants import key_digest
from queuety.masking import masked
from queuety.statuses import ENDED, Event, WorkflowStatus
from queuety.text import brief, printable
from queuety.validation import as_id
from queuety.workflows.context import WorkflowContext
from queuety.workflows.slas import Verb
from queuety.workflows.steps.base import (
    Step,
    StepFailed,
    after_start,
    has_come,
    has_elapsed,
    jump_to,
)
from queuety.workflows.steps.quorum import Quorum

APPROVAL, REJECTION, INPUT = "approval", "rejection", "input"
ANSWERS = (APPROVAL, REJECTION)
#: For each signal that answers a question, all the signals that answer the same question.
QUESTIONS = {APPROVAL: ANSWERS, REJECTION: ANSWERS, INPUT: (INPUT,)}


@dataclass(frozen=True)
class Delay(Step):
    kind = "delay"
    produces = False
    waits = True
    activity = "delay"
    seconds: float

    def describe_wait(self, since: str, until: str) -> str:
        return f"It has been in a delay since {since}{until}."

    def ends_at(self, ctx: WorkflowContext) -> datetime:
        return after_start(ctx, self.seconds)

    def begin(self, ctx: WorkflowContext) -> str | None:
        return codec.EMPTY if has_come(ctx, self.ends_at(ctx)) else None


@dataclass(frozen=True)
class DelayUntil(Delay):
    kind = "delay_until"
    #: The key of the state that has the time.
    key: str

    def ends_at(self, ctx: WorkflowContext) -> datetime:
        value = _value_in(codec.decode(ctx.state), self.key, "say when the delay ends")
        with suppress(ValueError, InvalidValue):
            moment = datetime.fromisoformat(value) if isinstance(value, str) else value
            return valid_moment(moment, self.key)
        raise _wrong_value(
            self.key, value, "an aware datetime or an ISO 8601 string with an offset, from 1970 on"
        )


def _value_in(state: codec.State, key: str, purpose: str) -> Any:
    if key not in state:
        raise StepFailed(f"The state has no key {key!r} to {purpose}")
    return state[key]


def _wrong_value(key: str, value: object, expected: str) -> StepFailed:
    """Return the error for a value of the state. It leaves out a private value, as it is shown."""
    found = "its value" if key.startswith("_") else brief(codec.without_secrets(value))
    return StepFailed(f"The state's {key!r} must be {expected}, not {found}")


@dataclass(frozen=True, kw_only=True)
class Wait(Step):
    waits = True
    jumps = "timeout"
    quorum: Quorum = field(default=Quorum())
    result_key: str | None = None
    timeout: float | None = None
    on_timeout: str | None = None

    def _times_out(self, ctx: WorkflowContext) -> bool:
        return self.timeout is not None and has_elapsed(ctx, self.timeout)

    def _met_at(self, ctx: WorkflowContext) -> datetime | None:
        """Return when what it waits for came, if that was in time."""
        return None

    def ends_at(self, ctx: WorkflowContext) -> datetime | None:
        if met_at := self._met_at(ctx):
            return min(met_at, ctx.now)  # The sender's clock may be ahead.
        return None if self.timeout is None else after_start(ctx, self.timeout)

    def _is_in_time(self, ctx: WorkflowContext, at: datetime | None) -> bool:
        """Return whether an event came before the timeout, or as a timeout of zero began."""
        if at is None or self.timeout is None:
            return True
        due_at = after_start(ctx, self.timeout)
        return at < due_at or (at == due_at and not self.timeout)

    def has_timed_out(self, ctx: WorkflowContext) -> bool:
        return not self._is_in_time(ctx, ctx.now)

    def _give_up(self, awaited: str) -> str:
        if self.on_timeout is None:
            raise StepFailed(self._explain_timeout(awaited))
        return jump_to(self.on_timeout)

    def _explain_timeout(self, awaited: str) -> str:
        return f"Timed out after {max(0, self.timeout or 0):.12g} s of waiting for {awaited}"

    def close_question(self, ctx: WorkflowContext) -> None:
        """Keep the answers to a question that has timed out from answering a later one."""

    def _output_of(self, name: str, data: object) -> codec.State:
        if self.result_key is not None:
            return {self.result_key: data}
        return codec.public(data or {} if data is None or isinstance(data, dict) else {name: data})

    def abandon(self, ctx: WorkflowContext, reason: str) -> str | None:
        for step in self.parts:
            if step.waits:
                step.leave(ctx)
        return super().abandon(ctx, reason)

    def describe_wait(self, since: str, until: str) -> str | None:
        return f"It has been waiting for {self.awaits} since {since}{until}."

    def retry(self, ctx: WorkflowContext) -> None:
        if self._times_out(ctx):
            ctx.run.step_started_at = ctx.now  # Otherwise it would time out again at once.

    def sla_ending(self, jump: object) -> Verb | None:
        return Verb.CANCEL if jump else Verb.MEET  # Only a timeout jumps.

    def destinations(self) -> list[str]:
        return [] if self.on_timeout is None else [self.on_timeout]


@dataclass(frozen=True)
class WaitForSignals(Wait):
    kind = "wait_for_signals"
    signals: Sequence[str]
    match: str | None = None
    correlate: str | None = None

    def _fitting(self, ctx: WorkflowContext) -> dict[str, tuple[SignalRecord, Any]]:
        """Return the signals that it would take, with their data."""
        needed = self.quorum.needed(len(self.signals))
        required = self._required(ctx)
        taken: dict[str, tuple[SignalRecord, Any]] = {}
        for signal in ctx.unread_signals(self.signals, oldest_only=not required):
            if (
                len(taken) < needed
                and signal.name not in taken
                and self._is_in_time(ctx, signal.sent_at)
            ):
                data = codec.decode(signal.encoded_data)
                if _fits(data, required):
                    taken[signal.name] = signal, data
        return taken

    def _met_at(self, ctx: WorkflowContext) -> datetime | None:
        times = [signal.sent_at or ctx.now for signal, _ in self._fitting(ctx).values()]
        return max(times) if self.quorum.is_met(len(self.signals), len(times)) else None

    def begin(self, ctx: WorkflowContext) -> str | None:
        """Take the awaited signals if enough have come. None is consumed until the wait is over."""
        taken, jump = self._fitting(ctx), None
        if not self.quorum.is_met(len(self.signals), len(taken)):
            if not self._times_out(ctx):
                ctx.run.status = WorkflowStatus.WAITING_FOR_SIGNAL
                return None
            missing = [name for name in self.waiting_for({}) if name not in taken]
            self.close_question(ctx)
            # If this fails the workflow, what has come so far is kept for a retry.
            jump = self._give_up(f"the signal {' and '.join(map(repr, missing))}")
        else:
            ctx.moment = max(after_start(ctx), *(s.sent_at or ctx.now for s, _ in taken.values()))
        for signal, _ in taken.values():
            ctx.consume(signal)
        return jump or self._encoded(taken)

    def peek(self, ctx: WorkflowContext) -> tuple[str, datetime] | None:
        at = self._met_at(ctx)
        return (self._encoded(self._fitting(ctx)), max(at, after_start(ctx))) if at else None

    def _encoded(self, taken: dict[str, tuple[SignalRecord, Any]]) -> str:
        received = {name: taken[name][1] for name in self.signals if name in taken}
        return codec.encode(self._output(received))

    def close_question(self, ctx: WorkflowContext) -> None:
        if names := sorted({each for name in self.signals for each in QUESTIONS.get(name, ())}):
            ctx.memo.missed_answers = sorted({*ctx.memo.missed_answers, *names})
        for signal in ctx.unread_signals(names, oldest_only=False):
            if not self._is_in_time(ctx, signal.sent_at):
                ctx.consume(signal)
                ctx.log(Event.EVENT_DROPPED, f"The {signal.name} was sent after the timeout")

    def accepts(self, ctx: WorkflowContext, name: str, data: str) -> bool:
        return name in self.signals and _fits(codec.decode(data), self._required(ctx))

    @property
    def takes_answers(self) -> bool:
        return any(name in self.signals for name in ANSWERS)

    def _required(self, ctx: WorkflowContext) -> codec.State:
        required: codec.State = codec.decode(self.match) if self.match else {}
        if self.correlate is not None:
            state = codec.decode(ctx.state)
            required[self.correlate] = _value_in(state, self.correlate, "correlate signals by")
        return required

    def _output(self, received: codec.State) -> codec.State:
        return codec.public(received) if self.result_key is None else {self.result_key: received}

    def waiting_for(self, state: codec.State) -> list[str | int]:
        return list(self.signals)

    @property
    def awaits(self) -> str:
        match = codec.public(codec.decode(self.match or codec.EMPTY))
        typed = json.dumps(match, ensure_ascii=False, default=str)  # Operators type data as JSON.
        needs = [printable(masked(typed), 1000)] if match else []
        needs += [f"the same {self.correlate!r} as the state"] if self.correlate else []
        names = " or ".join(map(repr, self.waiting_for({})))
        return f"signal {names} with {' and '.join(needs)}" if needs else f"signal {names}"


def waits_for(step: Step | None, names: Sequence[str]) -> bool:
    """Return whether a signal with one of these names could end a step's wait."""
    parts = step.parts if step else ()
    own = [each.signals if isinstance(each, WaitForSignals) else each.events for each in parts]
    return any(name in each for each in own for name in names)


def _fits(data: object, required: codec.State) -> bool:
    given = data if isinstance(data, dict) else {}
    return all(key in given and given[key] == value for key, value in required.items())


class WaitForSignal(WaitForSignals):
    kind = "wait_for_signal"

    def _output(self, received: codec.State) -> codec.State:
        return self._output_of(*received.popitem())


class WaitForAnswer(WaitForSignal):
    """Ends at the first approval or rejection."""

    @classmethod
    def of(cls, **options: Any) -> Self:
        return cls(cls.kind, ANSWERS, quorum=Quorum(1), **options)


class WaitForApproval(WaitForAnswer):
    kind = "wait_for_approval"

    def _output(self, received: codec.State) -> codec.State:
        if REJECTION in received:
            reason = _as_reason(received[REJECTION])
            raise StepFailed(f"Rejected: {reason}" if reason else "Rejected")
        return super()._output(received)

    def was_rejected(self, ctx: WorkflowContext) -> bool:
        run = ctx.run
        was_answered = run.step_started_at and self._is_in_time(ctx, run.finished_at)
        rejections = workflows.visits_with_signal(ctx.rows.db, run.id, [REJECTION])
        return bool(was_answered and rejections and not run.deadline_exceeded)

    def waiting_for(self, state: codec.State) -> list[str | int]:
        return [APPROVAL]


def _as_reason(data: object) -> str:
    """Return a rejection's data as text. Private keys are left out, since errors are shown."""
    if isinstance(data, dict):
        data = codec.public(data) or None
    if data is None or isinstance(data, str):
        return data or ""
    try:
        return json.dumps(data, default=codec.plain, ensure_ascii=False)
    except ValueError:  # Python refuses to print an integer with thousands of digits.
        return codec.encode(data)


class WaitForDecision(WaitForAnswer):
    kind = "wait_for_decision"

    def _output(self, received: codec.State) -> codec.State:
        [(name, data)] = received.items()
        outcome = "rejected" if name == REJECTION else "approved"
        return super()._output({name: {"outcome": outcome, "data": data}})


def event_digest(tenant: str, key: str) -> str:
    return key_digest(tenant, "event", key)


@dataclass(frozen=True)
class WaitForEvent(Wait):
    kind = "wait_for_event"
    #: The key of the state that has the event's key.
    key: str

    def _key_in(self, state: codec.State) -> str:
        value = _value_in(state, self.key, "name the awaited event")
        with suppress(InvalidValue):
            return valid_key(value, "")
        raise _wrong_value(self.key, value, "an event's key: a line of text, a number or a UUID")

    def _digest(self, ctx: WorkflowContext) -> str:
        return event_digest(ctx.run.tenant, self._key_in(codec.decode(ctx.state)))

    def _met_at(self, ctx: WorkflowContext) -> datetime | None:
        event = ctx.rows.event(self._digest(ctx))
        return event.at if event and self._is_in_time(ctx, event.at) else None

    def begin(self, ctx: WorkflowContext) -> str | None:
        event = ctx.rows.event(digest := self._digest(ctx))
        if event and self._is_in_time(ctx, event.at):
            ctx.moment = max(after_start(ctx), event.at)
            return codec.encode(self._output_of("event", codec.decode(event.encoded_data)))
        if self._times_out(ctx):
            return self._give_up(self.awaits)
        ctx.run.status = WorkflowStatus.WAITING_FOR_SIGNAL
        # A caller's snapshot may be old, so a worker has to look again even if it waited before.
        ctx.rows.drop_event_waits(ctx)
        if not event and (wait := EventWaitRecord(UNSAVED, ctx.run.id, digest)) not in ctx.added:
            ctx.added.append(wait)
        return None

    def leave(self, ctx: WorkflowContext) -> None:
        ctx.rows.drop_event_waits(ctx)
        ctx.added[:] = [each for each in ctx.added if type(each) is not EventWaitRecord]

    def waiting_for(self, state: codec.State) -> list[str | int]:
        return [self._key_in(state)] if self.key in codec.public(state) else []

    @property
    def awaits(self) -> str:
        return f"the event that the state's {self.key!r} names"


@dataclass(frozen=True)
class WaitForWorkflows(Wait):
    kind = "wait_for_workflows"
    names_workflows = True
    #: The ids themselves, or the key of the state that has them.
    targets: Sequence[int] | str

    def begin(self, ctx: WorkflowContext) -> str | None:
        listed = self.named_workflows(
            codec.decode(ctx.state) if isinstance(self.targets, str) else {}
        )
        ids = list(dict.fromkeys(listed))
        if ctx.run.id in ids:
            raise StepFailed(f"Workflow {ctx.run.id} cannot wait for itself")
        found = ctx.rows.outcomes_of(ids)
        for target, outcome in found.items():
            if not self._is_in_time(ctx, outcome.finished_at):  # It was running at the timeout.
                found[target] = WorkflowOutcome(WorkflowStatus.RUNNING, None, None)
        completed = [i for i in ids if i in found and found[i].status is WorkflowStatus.COMPLETED]
        if self.quorum.is_met(len(ids), len(completed)):
            ends = sorted(found[i].finished_at or ctx.now for i in completed)
            ctx.moment = max([after_start(ctx), *ends[: self.quorum.needed(len(ids))]])
            states = ctx.rows.public_states_of(completed)
            return self._output([states.get(i, "null") for i in listed])
        ongoing = [i for i in ids if i in found and found[i].status not in ENDED]
        failures = len(ids) - len(completed) - len(ongoing)
        if self.quorum.is_lost(len(ids), failures):
            first = min(set(ids).difference(completed, ongoing), default=None)
            cause = first and f"The awaited workflow {first} {fate_of(found.get(first))}"
            raise StepFailed(self.quorum.explain_loss(len(ids), cause or None))
        if self._times_out(ctx):
            return self._give_up(f"the workflows {brief(ongoing)}")
        needed = self.quorum.needed(len(ids))
        ctx.memo.successes_awaited = needed - len(completed)
        ctx.memo.failures_awaited = len(ids) - needed - failures + 1
        ctx.run.status = WorkflowStatus.WAITING_FOR_WORKFLOWS
        failed = [i for i in ids if i in found and found[i].status is WorkflowStatus.FAILED]
        ctx.wait_for(ongoing + failed)  # One that has failed may be retried.
        return None

    def on_awaited_ended(self, ctx: WorkflowContext, ending: WorkflowStatus | None) -> bool:
        """Count the ending, so that a wait for n workflows does not read all of them n times."""
        memo = ctx.memo
        if ending is WorkflowStatus.COMPLETED:
            memo.successes_awaited -= 1
        else:
            memo.failures_awaited -= 1
        return min(memo.successes_awaited, memo.failures_awaited) <= 0

    @property
    def outlasts_failures(self) -> bool:
        return self.quorum.count is not None

    def leave(self, ctx: WorkflowContext) -> None:
        ctx.memo.successes_awaited = ctx.memo.failures_awaited = 0
        if self.outlasts_failures:  # Nothing would end the waits for workflows that stay failed.
            ctx.removed += ctx.rows.free_waits(ctx.run)

    def describe_wait(self, since: str, until: str) -> None:
        """Leave it to the report, which can read which workflows are still awaited."""

    def _output(self, states: list[str]) -> str:
        if self.result_key is not None:
            return codec.under(self.result_key, codec.listed(states))
        merged: codec.State = {}
        for state in states:
            merged.update(codec.decode(state) or {})
        return codec.encode(merged, "the states of the awaited workflows")

    def waiting_for(self, state: codec.State) -> list[str | int]:
        return list(self.named_workflows(state))

    def named_workflows(self, state: codec.State) -> Sequence[int]:
        key = self.targets
        if not isinstance(key, str):
            return key
        return self._ids_in(key, _value_in(state, key, "name the awaited workflow"))

    def _ids_in(self, key: str, value: object) -> list[int]:
        ids = list(map(as_id, value)) if isinstance(value, list) else [None]
        if not all(ids):
            raise _wrong_value(key, value, "a list of workflows' ids")
        return list(filter(None, ids))


class WaitForWorkflow(WaitForWorkflows):
    kind = "wait_for_workflow"

    def _output(self, states: list[str]) -> str:
        return states[0] if self.result_key is None else codec.under(self.result_key, states[0])

    def _ids_in(self, key: str, value: object) -> list[int]:
        if not (workflow_id := as_id(value)):
            raise _wrong_value(key, value, "a workflow's id")
        return [workflow_id]


def fate_of(outcome: WorkflowOutcome | None) -> str:
    """Return words that say why a workflow will not complete."""
    if outcome is None:
        return "does not exist"
    if outcome.status is WorkflowStatus.CANCELLED:
        return "was cancelled"
    return f"failed: {outcome.error_message}"
