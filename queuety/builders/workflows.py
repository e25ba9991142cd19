"""The builder that users chain, with one method for each kind of step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypedDict, Unpack

from queuety.builders import compiler
from queuety.builders.policies import PolicyBuilder
from queuety.builders.slas import Slas, timed
from queuety.durations import Seconds, duration
from queuety.exceptions import InvalidDefinition
from queuety.handlers.paths import Handler
from queuety.jobs.options import StepOptions, check_option_names
from queuety.text import NAME_LENGTH, brief
from queuety.validation import valid_flag, valid_name
from queuety.workflows.definition import Definition, JobSpec
from queuety.workflows.steps import waits
from queuety.workflows.steps.base import Step
from queuety.workflows.steps.calls import Call
from queuety.workflows.steps.children import MAX_NESTING, RunWorkflow, Starter, StartWorkflows
from queuety.workflows.steps.failure_limit import FailureLimit
from queuety.workflows.steps.fan_out import ForEach, Parallel
from queuety.workflows.steps.quorum import Mode, Quorum

if TYPE_CHECKING:
    from queuety.builders.functions import DurableWorkflow

#: A workflow that another can start.
ChildWorkflow: TypeAlias = "WorkflowBuilder | DurableWorkflow[..., Any]"


class _EveryStep(TypedDict, total=False):
    when: Handler | None
    sla: Slas
    pauses: Slas


class CommonOptions(_EveryStep, total=False):
    """The options of a step that runs no handler."""

    name: str | None


class HandlerOptions(StepOptions, _EveryStep, total=False):
    """The options of a step that runs handlers."""


def workflow(name: str) -> "WorkflowBuilder":
    """Begin a workflow's definition. Add its steps with the methods of the builder."""
    return WorkflowBuilder(Definition(valid_name(name, "A workflow's name")))


class WorkflowBuilder(PolicyBuilder):
    """Builds a workflow. Each method returns a new builder, so one can be shared and built upon.

    Every method that adds a step takes `name` and `when`. Jumps, upgrades and the admin know a step
    by its `name`. `when` skips the step unless a condition holds: a key of the state whose value is
    true, or a handler that returns a bool.

    Each also takes `sla`, which times every visit to the step, and `pauses`, which stops other SLAs
    meanwhile. Both are one SLA or a list. A wait that jumps to its `on_timeout` cancels its `sla`.
    """

    # Running handlers

    def then(
        self, handler: Handler, name: str | None = None, **options: Unpack[HandlerOptions]
    ) -> Self:
        """Run `handler(state)`, and merge the dict that it returns into the state.

        The step is named after the handler. A result with `_next_step` jumps to the step of that
        name. `options`, such as `queue`, `max_attempts` and `timeout`, win over the handler's own.
        If the dispatcher cannot import a dotted path, the step stays on the default queue until a
        worker can, so pass `queue` if no such worker serves that queue.
        """
        task = _task(handler, options)
        return self._append(Call(compiler.name_of(task), task), name, options)

    def parallel(
        self,
        handlers: Sequence[Handler],
        name: str | None = None,
        *,
        mode: Mode = "all",
        quorum: int | None = None,
        **options: Unpack[HandlerOptions],
    ) -> Self:
        """Run handlers at once on the same state, and merge their results in this order.

        `mode` says how many must succeed: "all", "any", or "quorum" with `quorum=k`. The step ends
        as soon as that many have, and fails as soon as that many cannot.
        """
        tasks = [_task(each, options) for each in compiler.several(handlers, "handlers")]
        rule = Quorum.of(mode, quorum, len(tasks))
        return self._append(Parallel(Parallel.kind, tasks, quorum=rule), name, options)

    def for_each(
        self,
        items_key: str,
        handler: Handler,
        result_key: str | None = None,
        *,
        mode: Mode = "all",
        quorum: int | None = None,
        max_parallel: int | None = None,
        allow_failures: bool | float = False,
        reducer: Handler | None = None,
        name: str | None = None,
        **options: Unpack[HandlerOptions],
    ) -> Self:
        """Call `handler(state, item, index)` for each item of the list `state[items_key]`.

        The return values go under `result_key` in item order, with None for an item that did not
        succeed. `mode` and `quorum` are as for `parallel`. At most `max_parallel` items have a job
        at once, which is 1,000 by default.

        `allow_failures` lets the step succeed although items have failed. True allows any number,
        an int allows that many, and a float such as 0.01 allows that fraction of the items. One
        failure more fails the step at once.

        `reducer(state, outcomes)` runs last, and returns a dict to merge. Each outcome is a dict of
        `index`, `value` and `error`.
        """
        task = _task(handler, options, ("state", "item", "index"), "value")
        rule, placement = Quorum.of(mode, quorum), compiler.placement(options)
        limit = FailureLimit.of(allow_failures)
        if allow_failures and mode != "all":
            raise InvalidDefinition(
                f"allow_failures={allow_failures} has no effect with mode={mode!r}, which goes on "
                "past failures for as long as it can be met. Remove it."
            )
        step = ForEach(
            compiler.name_of(task),
            valid_name(items_key, "items_key"),
            [task],
            compiler.key(result_key, "result_key"),
            compiler.window(max_parallel),
            bool(allow_failures),
            None if reducer is None else compiler.task(reducer, placement, ("state", "outcomes")),
            limit,
            quorum=rule,
        )
        return self._append(step, name, options)

    def compensate_with(self, handler: Handler, **options: Unpack[StepOptions]) -> Self:
        """Set the handler that undoes the previous step when the workflow is compensated.

        It gets the public state as that step left it. Compensations run newest first when a run is
        cancelled, and with `compensate_on_failure` when it fails. A skipped step is not undone.
        """
        if not (last := self._last_step):
            raise InvalidDefinition("compensate_with() must follow the step that it undoes.")
        if last.compensation:
            raise InvalidDefinition(f"{last.name} has a compensation already.")
        return self._with_last_step(replace(last, compensation=compiler.task(handler, options)))

    # Loops

    def repeat_until(
        self,
        step_name: str,
        condition: Handler,
        max_iterations: int | None = None,
        **common: Unpack[CommonOptions],
    ) -> Self:
        """Go back to the earlier step `step_name` until the condition holds.

        `condition` is a key of the state, or a handler that returns a bool. The run fails if the
        loop is not done after `max_iterations` rounds.
        """
        loop = compiler.loop(self._steps, "until", step_name, condition, max_iterations)
        return self._add(loop, common)

    def repeat_while(
        self,
        step_name: str,
        condition: Handler,
        max_iterations: int | None = None,
        **common: Unpack[CommonOptions],
    ) -> Self:
        """Go back to the earlier step `step_name` while the condition holds.

        `condition` and `max_iterations` are as for `repeat_until`.
        """
        loop = compiler.loop(self._steps, "while", step_name, condition, max_iterations)
        return self._add(loop, common)

    # Waiting

    def delay(
        self,
        seconds: Seconds = 0,
        minutes: float = 0,
        hours: float = 0,
        days: float = 0,
        *,
        until: str | None = None,
        **common: Unpack[CommonOptions],
    ) -> Self:
        """Sleep durably, holding no thread or job. The time counts towards the deadline.

        Give a duration, whose parts add up, or give `until`. That is a key of the state, whose
        value is an aware datetime or an ISO 8601 string with an offset. A time that has passed ends
        the delay at once.
        """
        if until is None:
            length = duration(seconds, minutes, hours, days).total_seconds()
            return self._add(waits.Delay(waits.Delay.kind, length), common)
        if seconds or minutes or hours or days:
            raise InvalidDefinition("A delay takes a duration or until=, not both.")
        if not isinstance(until, str):
            raise InvalidDefinition(
                f"until= takes a key of the state, not {brief(until)}. Put the time in the state, "
                "so that each run has its own."
            )
        step = waits.DelayUntil(waits.Delay.kind, 0, valid_name(until, "until"))
        return self._add(step, common)

    def wait_for_signal(
        self,
        signal: str | None = None,
        result_key: str | None = None,
        *,
        match: dict[str, Any] | None = None,
        correlate: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: str | None = None,
        **common: Unpack[CommonOptions],
    ) -> Self:
        """Wait for `queuety.signal(id, signal, data)`. A signal that was sent early is kept.

        `signal` defaults to `name`. The data goes under `result_key`, or else its public keys are
        merged into the state. Only a signal counts whose data has the entries of `match`, and the
        same value under the key `correlate` as the state has.

        After `timeout` the run fails, or jumps to the step that `on_timeout` names.
        """
        awaited = common.pop("name", None) if signal is None else signal
        awaited = valid_name(awaited, "A signal's name")
        given = compiler.waiting(result_key, timeout, on_timeout)
        given |= compiler.matching(match, correlate)
        step = waits.WaitForSignal(f"wait_for_{awaited}"[:NAME_LENGTH], [awaited], **given)
        return self._add(step, common)

    def wait_for_signals(
        self,
        names: Sequence[str],
        mode: Mode = "all",
        result_key: str | None = None,
        *,
        quorum: int | None = None,
        match: dict[str, Any] | None = None,
        correlate: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: str | None = None,
        **common: Unpack[CommonOptions],
    ) -> Self:
        """Wait until enough of these signals arrive. Their data is keyed by their names.

        `mode` and `quorum` are as for `parallel`, and the rest are as for `wait_for_signal`.
        """
        signals = [valid_name(each, "A signal's name") for each in compiler.several(names, "names")]
        if len(set(signals)) < len(signals):
            raise InvalidDefinition(f"A signal is named twice in {brief(signals)}.")
        given = compiler.waiting(result_key, timeout, on_timeout)
        given |= compiler.matching(match, correlate)
        rule = Quorum.of(mode, quorum, len(signals))
        step = waits.WaitForSignals(waits.WaitForSignals.kind, signals, quorum=rule, **given)
        return self._add(step, common)

    def wait_for_event(
        self,
        state_key: str,
        result_key: str | None = None,
        *,
        timeout: Seconds | None = None,
        on_timeout: str | None = None,
        **common: Unpack[CommonOptions],
    ) -> Self:
        """Wait for `queuety.publish(state[state_key], data)`. It may have been published before.

        `result_key`, `timeout` and `on_timeout` are as for `wait_for_signal`.
        """
        given = compiler.waiting(result_key, timeout, on_timeout)
        step = waits.WaitForEvent("wait_for_event", valid_name(state_key, "state_key"), **given)
        return self._add(step, common)

    def wait_for_approval(
        self,
        result_key: str = "approval",
        *,
        timeout: Seconds | None = None,
        on_timeout: str | None = None,
        **common: Unpack[CommonOptions],
    ) -> Self:
        """Wait for `queuety.approve(id, data)`, and put the data under `result_key`.

        `queuety.reject(id)` fails the run, and a retry asks again.
        `timeout` and `on_timeout` are as for `wait_for_signal`.
        """
        given = compiler.waiting(result_key, timeout, on_timeout)
        return self._add(waits.WaitForApproval.of(**given), common)

    def wait_for_decision(
        self,
        result_key: str = "decision",
        *,
        timeout: Seconds | None = None,
        on_timeout: str | None = None,
        **common: Unpack[CommonOptions],
    ) -> Self:
        """Wait for `queuety.approve` or `queuety.reject`, and go on either way.

        `result_key` gets `{"outcome": "approved" or "rejected", "data": data}`.
        `timeout` and `on_timeout` are as for `wait_for_signal`.
        """
        given = compiler.waiting(result_key, timeout, on_timeout)
        return self._add(waits.WaitForDecision.of(**given), common)

    def wait_for_input(
        self,
        result_key: str = "input",
        *,
        timeout: Seconds | None = None,
        on_timeout: str | None = None,
        **common: Unpack[CommonOptions],
    ) -> Self:
        """Wait for `queuety.submit_input(id, data)`, and put the data under `result_key`.

        `timeout` and `on_timeout` are as for `wait_for_signal`.
        """
        return self.wait_for_signal(
            waits.INPUT, result_key, timeout=timeout, on_timeout=on_timeout, **common
        )

    def wait_for_workflow(
        self,
        id_or_state_key: int | str,
        result_key: str | None = None,
        *,
        timeout: Seconds | None = None,
        on_timeout: str | None = None,
        **common: Unpack[CommonOptions],
    ) -> Self:
        """Wait until another workflow completes, given its id or the state's key for its id.

        Its public state goes under `result_key`, or else is merged. The step fails if that workflow
        fails, is cancelled or does not exist.
        `timeout` and `on_timeout` are as for `wait_for_signal`.
        """
        targets = compiler.targets(
            id_or_state_key if isinstance(id_or_state_key, str) else [id_or_state_key]
        )
        given = compiler.waiting(result_key, timeout, on_timeout)
        step = waits.WaitForWorkflow(waits.WaitForWorkflow.kind, targets, **given)
        return self._add(step, common)

    def wait_for_workflows(
        self,
        ids_or_state_key: Sequence[int] | str,
        mode: Mode = "all",
        result_key: str | None = None,
        *,
        quorum: int | None = None,
        timeout: Seconds | None = None,
        on_timeout: str | None = None,
        **common: Unpack[CommonOptions],
    ) -> Self:
        """Wait until enough other workflows complete, given their ids or the state's key for them.

        Their public states are listed under `result_key`, with None for a workflow that has not
        completed, or else are merged in order. `mode` and `quorum` are as for `parallel`. `timeout`
        and `on_timeout` are as for `wait_for_signal`. A workflow that fails still counts as a
        success if it is retried and completes while the wait goes on.
        """
        targets = compiler.targets(ids_or_state_key)
        rule = Quorum.of(mode, quorum, None if isinstance(targets, str) else len(set(targets)))
        given = compiler.waiting(result_key, timeout, on_timeout)
        step = waits.WaitForWorkflows(waits.WaitForWorkflows.kind, targets, quorum=rule, **given)
        return self._add(step, common)

    # Other workflows

    def run_workflow(self, child: ChildWorkflow, **common: Unpack[CommonOptions]) -> Self:
        """Run a child on the public state as one step, and merge its final public state.

        The child is a builder or a durable function. It is paused, resumed, retried and cancelled
        with this run, and its failure fails this run.
        """
        return self._append_starter(RunWorkflow(_valid_child(child).name, ""), child, common)

    def start_workflows(
        self,
        items_key: str,
        child: ChildWorkflow,
        result_key: str | None = None,
        *,
        payload_key: str = "item",
        inherit_state: bool = True,
        **common: Unpack[CommonOptions],
    ) -> Self:
        """Start an independent run of `child` for each item of the list `state[items_key]`.

        The step does not wait for them, and lists their ids under `result_key`. Each run gets this
        run's public state without `items_key`, unless `inherit_state` is false. An item that is a
        dict is merged into that, and any other item goes under `payload_key`.
        """
        step = StartWorkflows(
            _valid_child(child).name,
            "",
            valid_name(items_key, "items_key"),
            compiler.key(result_key, "result_key"),
            valid_name(payload_key, "payload_key"),
            valid_flag(inherit_state, "inherit_state"),
        )
        return self._append_starter(step, child, common)

    def _append_starter(self, step: Starter, given: ChildWorkflow, common: CommonOptions) -> Self:
        child = _valid_child(given)
        if child._nesting >= MAX_NESTING:
            raise InvalidDefinition(
                f"The children of {self.name} would be nested more than {MAX_NESTING} levels deep. "
                "Run them one after another, or use a loop."
            )
        longer = self._add(replace(step, child=child.draft.digest), common)
        return replace(
            longer,
            _children=(*self._children, (longer._steps[-1].name, child)),
            _nesting=max(self._nesting, child._nesting + 1),
        )

    def _add(self, step: Step, common: CommonOptions) -> Self:
        check_option_names(common, CommonOptions.__annotations__)
        return self._append(step, common.get("name"), common)

    def _append(self, step: Step, name: str | None, options: Mapping[str, Any]) -> Self:
        """Append a step. A condition's job has the queue and priority in the step's `options`."""
        if (when := options.get("when")) is not None:
            step = replace(step, when=compiler.condition(when, options))
        return self.with_step(timed(step, options.get("sla"), options.get("pauses")), name)


def _task(handler: Handler, options: HandlerOptions, *more: Any) -> JobSpec:
    own = {key: value for key, value in options.items() if key not in _EveryStep.__annotations__}
    return compiler.task(handler, own, *more)


def _valid_child(child: object) -> WorkflowBuilder:
    child = getattr(child, "_builder", child)
    if not isinstance(child, WorkflowBuilder):
        raise InvalidDefinition(
            f"A child must come from queuety.workflow() or @durable.workflow, not {brief(child)}."
        )
    compiler.check_whole(child.draft)
    return child
