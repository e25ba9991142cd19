"""Steps that start workflows. A child has a higher id, so the lock order puts it second."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from queuety import codec
from queuety.db.records import UNSAVED, WaitRecord, WorkflowOutcome
from queuety.statuses import ENDED, FINAL, WorkflowStatus
from queuety.workflows import commands, compensation, transitions, workload
from queuety.workflows.context import ChildRequest, Position, Started, WorkflowContext
from queuety.workflows.engine_state import EngineState
from queuety.workflows.steps.base import OverBudget, Step, StepFailed
from queuety.workflows.steps.waits import fate_of

#: Starting, pausing or cancelling a child takes several of Python's frames for each level.
MAX_NESTING = 50

Children = Mapping[int, WorkflowContext]


def request_for(
    ctx: WorkflowContext,
    digest: str,
    count: int,
    size: int,
    states: Callable[[], Iterable[str]],
    depth: int | None,
) -> ChildRequest:
    """Check and describe children. With no `depth` they are not part of the parent's work."""
    started = ctx.memo.workflows_started + count
    if (most := ctx.definition.max_started_workflows) and started > most:
        raise OverBudget(f"{started:,} workflows are more than max_started_workflows({most})")
    ctx.rows.workload.add_step(count, size)
    memo = EngineState(depth=depth, began_at=ctx.own_time.isoformat()) if depth else EngineState()
    if depth is not None and ctx.run.sla_due_at:
        memo.parents_sla_at = ctx.run.sla_due_at.isoformat()
    deadline_at = None if depth is None else ctx.run.nearest_deadline_at
    position = Position(memo=memo.written(), parents_deadline_at=deadline_at)
    return ChildRequest(digest, count, states, position, are_owned=depth is not None)


def note_started(ctx: WorkflowContext, request: ChildRequest, started: Started) -> None:
    """Count new children, and wait for those that are the parent's own and have not ended.

    Such a child was inserted as `awaited`, and no other transaction can see it yet. So its wait
    need not be due until it ends.
    """
    ctx.memo.workflows_started += request.count
    if request.are_owned:
        ctx.added += [
            WaitRecord(UNSAVED, ctx.run.id, child_id, ctx.run.visit, owns=True, due=None)
            for child_id in started.ids
            if child_id not in started.ended
        ]


def go_on(ctx: WorkflowContext, request: ChildRequest, started: Started) -> None:
    """Move a workflow on, now that the engine has met its `child_request`."""
    note_started(ctx, request, started)
    step = ctx.step
    assert isinstance(step, Starter)
    try:
        if (output := step.on_started(ctx, started)) is None:
            return
        transitions.leave_step(ctx, output)
    except transitions.Refusal as refusal:
        transitions.fail_for(ctx, refusal)
    else:
        transitions.proceed(ctx)


def postpone(ctx: WorkflowContext) -> None:
    """Have a later transaction resume the step, which then asks for its children again."""
    ctx.run.wake_at, ctx.child_request = ctx.now, None


class Parent(Step):
    """A step whose `own_children` are paused, resumed and cancelled with its run."""

    def pause(self, ctx: WorkflowContext) -> None:
        super().pause(ctx)
        for child in ctx.rows.lock_others(self.own_children(ctx)).values():
            if child.run.status not in ENDED:
                commands.pause(child)

    def unpause(self, ctx: WorkflowContext) -> None:
        for child in ctx.rows.lock_others(self.own_children(ctx)).values():
            if child.run.status not in ENDED:
                commands.resume(child)

    def abandon(self, ctx: WorkflowContext, reason: str) -> str | None:
        if ids := self.own_children(ctx):
            cancel(ctx, ids, ctx.rows.lock_others(ids))
        return super().abandon(ctx, reason)


def retry(child: WorkflowContext | None) -> bool:
    """Retry a child if that is possible. Return False if a new child has to take its place."""
    if child and commands.is_retryable(child):
        commands.retry(child)
        return True
    return child is not None and child.run.status not in ENDED - {WorkflowStatus.COMPLETED}


def cancel(ctx: WorkflowContext, ids: Collection[int], locked: Children) -> None:
    """Stop the children of a workflow that has ended."""
    # A failed child is left for a retry, unless the parent's work is to be undone.
    undoing = ctx.run.status in FINAL or ctx.undoes_its_failure
    for child in locked.values():
        if child.run.status not in (FINAL if undoing else ENDED):
            commands.cancel(child)
    wait_until_stopped(ctx, ids, locked)


def wait_until_stopped(ctx: WorkflowContext, ids: Collection[int], locked: Children) -> bool:
    """Return whether a child could not be locked or has work left. If so, wake the parent later.

    The caller passes its own view of them, since a second try at a lock could find one changed.
    """
    run = ctx.run
    working = [i for i, child in locked.items() if not compensation.has_stopped_working(child)]
    ctx.wait_for(working, owns=True)
    busy = ctx.rows.outcomes_of([i for i in ids if i not in locked])
    ctx.added += [WaitRecord(UNSAVED, run.id, i, run.visit, owns=True) for i in busy]
    ctx.memo.child_is_unsettled = bool(working or busy)
    return ctx.memo.child_is_unsettled


@dataclass(frozen=True)
class Starter(Step):
    """Sets `ctx.child_request`, so that the engine can start many workflows' children together."""

    starts_workflows = True
    #: The digest of the child's definition.
    child: str

    @property
    def children(self) -> list[str]:
        return [self.child]

    @abstractmethod
    def on_started(self, ctx: WorkflowContext, started: Started) -> str | None:
        """Continue once the children exist. Return as `begin` does."""

    def _is_postponed(self, ctx: WorkflowContext) -> bool:
        """Return whether this transaction is at its `Workload` bound. If so, set a timer."""
        ctx.run.wake_at = None
        if is_full := ctx.rows.workload.is_full:
            postpone(ctx)
        return is_full

    def leave(self, ctx: WorkflowContext) -> None:
        ctx.child_request = None


class RunWorkflow(Parent, Starter):
    """The child is the parent's own work: it is paused, retried and cancelled with it."""

    kind = "run_workflow"

    def begin(self, ctx: WorkflowContext) -> str | None:
        memo = ctx.memo
        if memo.rewound_child:
            memo.child, memo.child_is_unsettled, memo.rewound_child = memo.rewound_child, True, None
            return self.resume(ctx)
        memo.child_is_unsettled = False
        return self._start_child(ctx)

    def _start_child(self, ctx: WorkflowContext) -> str | None:
        if self._is_postponed(ctx):
            return None
        state = codec.without_private_keys(ctx.state)
        depth = self._depth_of_child(ctx)
        ctx.child_request = request_for(ctx, self.child, 1, len(state), lambda: [state], depth)
        return None

    def _depth_of_child(self, ctx: WorkflowContext) -> int:
        return ctx.memo.depth

    def on_started(self, ctx: WorkflowContext, started: Started) -> str | None:
        [ctx.memo.child] = started.ids
        return self.resume(ctx) if ctx.memo.child in started.ended else None

    def resume(self, ctx: WorkflowContext) -> str | None:
        memo, ids = ctx.memo, self.own_children(ctx)
        is_replaced = ids and memo.child_is_unsettled
        if is_replaced and not wait_until_stopped(ctx, ids, ctx.rows.lock_others(ids)):
            memo.child = None
        if not (child_id := memo.child):
            return self.begin(ctx)
        if memo.child_is_unsettled:
            return None
        outcome = (outcomes := ctx.rows.outcomes_of([child_id])).get(child_id)
        ended_at = outcome and outcome.finished_at
        if self._depth_of_child(ctx) or ctx.run.sla_due_at:  # Other children note no time.
            ended_at = ctx.rows.last_end_of(outcomes)
        ctx.moment = ended_at or ctx.now
        if outcome and outcome.status is WorkflowStatus.COMPLETED:
            return self._output(ctx.rows.public_states_of([child_id])[child_id])
        if not outcome or outcome.status in ENDED:
            raise StepFailed(failure_of(child_id, outcome))
        ctx.wait_for([child_id], owns=True)
        return None

    def _output(self, final_state: str) -> str:
        return final_state

    def own_children(self, ctx: WorkflowContext) -> list[int]:
        return [ctx.memo.child] if ctx.memo.child else []

    def _child(self, ctx: WorkflowContext) -> WorkflowContext | None:
        return ctx.rows.lock_others(self.own_children(ctx)).get(ctx.memo.child or 0)

    def was_rejected(self, ctx: WorkflowContext) -> bool:
        child = self._child(ctx)
        return bool(
            child and child.run.status is WorkflowStatus.FAILED and child.step.was_rejected(child)
        )

    def retry(self, ctx: WorkflowContext) -> None:
        """Retry the child. If it cannot be retried, start a new child once its jobs stop."""
        ctx.memo.child_is_unsettled = not retry(self._child(ctx))

    def abandon(self, ctx: WorkflowContext, reason: str) -> str | None:
        if (child := self._child(ctx)) and child.run.status is WorkflowStatus.COMPLETED:
            ctx.memo.child_is_unsettled = False
            return self._output(codec.without_private_keys(child.state))
        cancel(ctx, self.own_children(ctx), {child.run.id: child} if child else {})
        return None

    def leave(self, ctx: WorkflowContext) -> None:
        super().leave(ctx)
        ctx.memo.child = None


def failure_of(child_id: int, outcome: WorkflowOutcome | None) -> str:
    return f"The child workflow {child_id} {fate_of(outcome)}"


@dataclass(frozen=True)
class StartWorkflows(Starter):
    kind = "start_workflows"
    items_key: str
    result_key: str | None = None
    payload_key: str = "item"
    inherit_state: bool = True

    def begin(self, ctx: WorkflowContext) -> str | None:
        if self._is_postponed(ctx):
            return None
        rest, items = codec.split_list(ctx.state, self.items_key)
        inherited = codec.without_private_keys(rest) if self.inherit_state else codec.EMPTY
        size = len(items) * len(inherited) + sum(map(len, items))
        _check_limits(len(items), size)
        # Check the result first. Once the children exist, a retry would start them again.
        transitions.state_after(ctx, self._output([2**63 - 1] * len(items)))

        def states() -> Iterable[str]:
            return (codec.merge(inherited, self._own_state(item)) for item in items)

        ctx.child_request = request_for(ctx, self.child, len(items), size, states, None)
        return None

    def on_started(self, ctx: WorkflowContext, started: Started) -> str | None:
        return self._output(started.ids)

    def _own_state(self, item: str) -> str:
        return item if isinstance(codec.decode(item), dict) else codec.under(self.payload_key, item)

    def _output(self, ids: list[int]) -> str:
        if self.result_key is None:
            return codec.EMPTY
        return codec.under(self.result_key, codec.listed(map(str, ids)))


def _check_limits(count: int, size: int) -> None:
    if count > workload.MAX_CHILDREN:
        raise StepFailed(
            f"{count:,} workflows are more than the {workload.MAX_CHILDREN:,} that one step can "
            "start. Start them in several steps, or in a loop"
        )
    if size > workload.MAX_CHILD_BYTES:
        raise StepFailed(
            f"The states of {count:,} workflows would take {size / 2**20:,.0f} MiB, and one step "
            f"can start {workload.MAX_CHILD_BYTES // 2**20} MiB. Pass inherit_state=False, or keep "
            "large data in an artifact or under a private key"
        )
