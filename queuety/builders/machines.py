"""The builder of state machines."""

from dataclasses import replace
from typing import Self, Unpack

from queuety.builders import compiler
from queuety.builders.slas import Slas, timed
from queuety.builders.workflows import WorkflowBuilder
from queuety.exceptions import InvalidDefinition
from queuety.handlers.paths import Handler
from queuety.jobs.options import StepOptions
from queuety.text import NAME_LENGTH
from queuety.validation import valid_flag, valid_name
from queuety.workflows.definition import Definition
from queuety.workflows.steps.base import Step
from queuety.workflows.steps.machine import Action, AwaitEvent, Transition


def machine(name: str) -> "MachineBuilder":
    """Begin a state machine's definition. The first state is the initial one."""
    return MachineBuilder(Definition(valid_name(name, "A machine's name")))


class MachineBuilder(WorkflowBuilder):
    """Builds a state machine, which has a workflow's deadlines, hooks, defaults and dispatch."""

    def state(
        self,
        name: str,
        action: Handler | None = None,
        *,
        final: bool = False,
        sla: Slas = (),
        pauses: Slas = (),
        **options: Unpack[StepOptions],
    ) -> Self:
        """Add a state. Its `action` runs on entry, and may return `{"_event": name}` to move on.

        The machine completes when it enters a `final` state. `options` are those of a step.
        `sla` times each stay in the state, and `pauses` stops other SLAs meanwhile.
        """
        name, final = valid_name(name, "A state's name"), valid_flag(final, "final")
        if action is None:
            if options:
                raise InvalidDefinition(
                    f"The state {name!r} has no action, so {next(iter(options))}= would have no "
                    "effect. Remove it, or pass action=."
                )
            return self.with_step(timed(AwaitEvent(name, name, final), sla, pauses), name)
        entry = timed(Action(name, compiler.task(action, options)), sla, pauses)
        waiting = timed(AwaitEvent(f"in {name}"[:NAME_LENGTH], name, final), sla, pauses)
        return self.with_step(entry, name).with_step(waiting, None)

    def on(self, event: str, target: str, guard: Handler | None = None) -> Self:
        """Add a transition from the latest state. The first one whose guard holds is taken.

        `guard` is a handler that returns a bool, given the state with the event's data merged in.
        """
        if not (state := self._last_step):
            raise InvalidDefinition("on() must follow the state that it leads out of.")
        assert isinstance(state, AwaitEvent)
        if state.final:
            raise InvalidDefinition(f"{state.state!r} is final, so nothing can lead out of it.")
        if any(each.event == event and not each.guard for each in state.transitions):
            raise InvalidDefinition(f"{state.state!r} takes {event!r} already, with no guard.")
        transition = Transition(
            valid_name(event, "An event's name"),
            valid_name(target, "A target"),
            None if guard is None else compiler.task(guard, {}, returns="bool"),
        )
        leaving = replace(state, transitions=(*state.transitions, transition))
        return self._with_last_step(leaving)

    def prune_state_after(self, steps: int = 2) -> Self:
        """Raise InvalidDefinition, because a machine cannot prune its state."""
        raise InvalidDefinition("A machine cannot prune its state: even a dropped event is a step.")

    def with_step(self, step: Step, name: str | None) -> Self:
        """Append a step of a state, and refuse every other kind of step."""
        if not isinstance(step, Action | AwaitEvent):
            raise InvalidDefinition("A machine has only states. Give one an action= instead.")
        return super().with_step(step, name)
