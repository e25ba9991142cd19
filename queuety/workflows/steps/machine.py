"""The steps of a state machine. An event is a signal, and a transition is a jump."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from queuety import codec
from queuety.db.records import JobRecord, SignalRecord
from queuety.exceptions import InvalidDefinition
from queuety.statuses import Event, StepStatus, WorkflowStatus
from queuety.text import brief
from queuety.workflows.context import WorkflowContext
from queuety.workflows.definition import Definition, DefinitionNode, JobSpec
from queuety.workflows.slas import Verb
from queuety.workflows.steps.base import (
    END,
    NEXT_STEP,
    TRUE,
    Edge,
    Step,
    StepFailed,
    after_start,
    jump_to,
    offer_pending,
)
from queuety.workflows.steps.calls import Call
from queuety.workflows.steps.waits import ANSWERS

OWN_EVENT = "_event"


@dataclass(frozen=True)
class Transition(DefinitionNode):
    kind = "transition"
    event: str
    target: str
    guard: JobSpec | None = None


class Action(Call):
    """Runs as its state is entered. The state's `AwaitEvent` is the next step."""

    kind = "action"

    def job_succeeded(self, ctx: WorkflowContext, job: JobRecord, result: str) -> str | None:
        event = codec.decode(result).get(OWN_EVENT)
        events = ctx.definition.steps[ctx.run.step_index + 1].waiting_for({})
        if event is not None and event not in events:
            raise StepFailed(
                f"Its action returned the event {brief(event)}, but {self.name!r} takes "
                f"{', '.join(map(str, events)) or 'none'}"
            )
        return result

    def sla_ending(self, jump: object) -> Verb | None:
        return Verb.MEET if jump else None


@dataclass(frozen=True)
class AwaitEvent(Step):
    """Consumes one event per visit. If no transition matches, drops the event and waits again."""

    kind = "await_event"
    waits = True
    jumps = "event"
    state: str
    final: bool = False
    transitions: Sequence[Transition] = ()

    def begin(self, ctx: WorkflowContext) -> str | None:
        if self.final:
            return jump_to(END)
        if offer_pending(ctx, ctx.unfinished_jobs()):  # A guard is deciding.
            return None
        own = codec.decode(ctx.state).get(OWN_EVENT) if self.name != self.state else None
        signal = None if own else next(iter(queued_events(ctx, oldest_only=True)), None)
        if not (event := own or (signal and signal.name)):
            ctx.run.status = WorkflowStatus.WAITING_FOR_SIGNAL
            return None
        given = codec.decode(signal.encoded_data) if signal else None
        output = codec.public(given) if isinstance(given, dict) else {}
        if not (target := self._target(ctx, event, output)):
            return None
        if signal:
            ctx.consume(signal)
        if target is _NOWHERE:
            ctx.log(Event.EVENT_DROPPED, f"{self.state!r} did not take {event!r}")
            target, output = self.name, {}
        return codec.encode(output | ({OWN_EVENT: None} if own else {}) | {NEXT_STEP: target})

    def _target(self, ctx: WorkflowContext, event: str, data: codec.State) -> str | None:
        """Return the state that an event leads to, or None while a guard's job is running."""
        for position, transition in enumerate(self.transitions):
            if transition.event != event:
                continue
            if not transition.guard:
                return transition.target
            if not (answer := ctx.rows.results(ctx.run).get(position)):
                job = ctx.add_job(transition.guard, position)
                job.payload = codec.merge(ctx.state, codec.encode(data))
                return None
            if answer.result == TRUE:
                return transition.target
        return _NOWHERE

    def job_succeeded(self, ctx: WorkflowContext, job: JobRecord, result: str) -> str | None:
        job.result = result
        return self.begin(ctx) if ctx.is_running else None

    def peek(self, ctx: WorkflowContext) -> tuple[str, datetime] | None:
        for signal in queued_events(ctx, oldest_only=True)[:1]:
            taken = next((each for each in self.transitions if each.event == signal.name), None)
            if taken and not taken.guard:  # A guard is a handler, which a paused run does not run.
                return jump_to(taken.target), max(after_start(ctx), signal.sent_at or ctx.now)
        return None

    def enter(self, ctx: WorkflowContext) -> str | None:
        """Start no clock again if the machine has only stayed in its state."""
        is_timed = any(spec.name in ctx.clocks for spec in self.timed_by)
        last = ctx.visit_record(ctx.run.visit - 1) if is_timed else None
        if last and last.status is StepStatus.COMPLETED and last.name in (self.name, self.state):
            return self.begin(ctx)
        return super().enter(ctx)

    def sla_ending(self, jump: object) -> Verb | None:
        return None if jump == self.name else Verb.MEET

    def accepts(self, ctx: WorkflowContext, name: str, data: str) -> bool:
        return True

    @property
    def takes_answers(self) -> bool:
        return any(transition.event in ANSWERS for transition in self.transitions)

    def waiting_for(self, state: codec.State) -> list[str | int]:
        return [*self.events]

    @property
    def events(self) -> list[str]:
        return list(dict.fromkeys(transition.event for transition in self.transitions))

    def describe_wait(self, since: str, until: str) -> str:
        names = " or ".join(map(repr, self.events))
        return f"It has been in state {self.state!r} since {since}, waiting for event {names}."

    def edges(self, following: str) -> list[Edge]:
        return [Edge(END)] if self.final else [Edge(t.target, t.event) for t in self.transitions]

    def destinations(self) -> list[str]:
        return list(dict.fromkeys(transition.target for transition in self.transitions))

    def check(self) -> None:
        if not self.final and not self.transitions:
            raise InvalidDefinition(
                f"Nothing leads out of the state {self.state!r}. Add .on(...), or final=True."
            )


_NOWHERE = "\0"


def states_of(definition: Definition) -> dict[str, AwaitEvent]:
    return {step.state: step for step in definition.steps if isinstance(step, AwaitEvent)}


def queued_events(ctx: WorkflowContext, *, oldest_only: bool) -> list[SignalRecord]:
    states = states_of(ctx.definition).values()
    names = {transition.event for state in states for transition in state.transitions}
    return ctx.unread_signals(sorted(names), oldest_only=oldest_only)


def possible_states(ctx: WorkflowContext) -> set[str]:
    """Return the states that a machine may reach once its action and queued events are done."""
    states = states_of(ctx.definition)

    def entering(names: set[str]) -> set[str]:
        reached, frontier = set(names), list(names)
        while frontier:
            state = states[frontier.pop()]
            if state.name != state.state:  # Its action may move on.
                frontier += (fresh := set(state.destinations()) - reached)
                reached |= fresh
        return reached

    step = ctx.step
    possible = {step.state} if isinstance(step, AwaitEvent) else entering({step.name})
    if isinstance(step, AwaitEvent) and codec.decode(ctx.state).get(OWN_EVENT):
        possible |= entering(set(step.destinations()))
    for signal in queued_events(ctx, oldest_only=False):
        ways = {n: [t for t in states[n].transitions if t.event == signal.name] for n in possible}
        possible = {name for name, found in ways.items() if all(t.guard for t in found)}
        possible |= entering({t.target for found in ways.values() for t in found})
    return possible
