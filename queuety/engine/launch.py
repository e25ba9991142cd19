"""Making new runs in memory, for a dispatch or as children. `UnitOfWork` writes them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial

from queuety.db.new_workflows import NewWorkflowRecord
from queuety.db.records import UNSAVED, JobRecord
from queuety.engine.isolating import isolate_failures
from queuety.jobs.context import tick_in
from queuety.jobs.tenants import Labels
from queuety.statuses import ENDED, WorkflowStatus
from queuety.workflows import calendars, slas, start_times, transitions, workload
from queuety.workflows.context import ChildRequest, Position, Started, WorkflowContext
from queuety.workflows.definition import Definition
from queuety.workflows.related_rows import RelatedRows
from queuety.workflows.steps import children
from queuety.workflows.steps.base import OverBudget
from queuety.workflows.workload import Workload

LAUNCH_ROWS = 5000

_FIRST_STEP = Position()


@dataclass(slots=True)
class Origin:
    """What the runs of one dispatch, or the children of one step, have in common."""

    context: str | None
    labels: Labels
    position: Position = _FIRST_STEP
    deadline: datetime | timedelta | None = None
    run_at: datetime | None = None
    parent_id: int | None = None
    is_awaited: bool = False
    is_fork: bool = False


#: A run to start, with its encoded state.
NewRun = tuple[Origin, str]
#: A workflow, with the children that its step has asked for.
Parent = tuple[WorkflowContext, ChildRequest]
#: Starts children that have one definition, all or none, and returns those of each parent.
Launch = Callable[[list[Parent]], list[Started]]


@dataclass(slots=True)
class Launched:
    ids: list[int] = field(default_factory=list)
    #: The ids of the runs that ended as they started.
    ended: set[int] = field(default_factory=set)
    #: The new workflows that failed as they started, their children included.
    failed: list[WorkflowContext] = field(default_factory=list)

    def add(self, contexts: list[WorkflowContext], failed_children: list[WorkflowContext]) -> None:
        ended = [ctx for ctx in contexts if ctx.run.status in ENDED]
        self.ids += [ctx.run.id for ctx in contexts]
        self.ended.update(ctx.run.id for ctx in ended)
        self.failed += failed_children
        self.failed += [ctx for ctx in ended if ctx.run.status is WorkflowStatus.FAILED]


def start_in_memory(
    rows: RelatedRows, now: datetime, definition: Definition, origin: Origin, state: str
) -> WorkflowContext:
    """Make a run, and move it on until it has to wait. Nothing is written, so it has no id yet."""
    deadline = origin.deadline
    start = max(now, origin.run_at or now)
    deadline_at = start + deadline if isinstance(deadline, timedelta) else deadline
    run = NewWorkflowRecord(
        UNSAVED,
        definition.digest,
        now,
        state,
        len(state),
        deadline_at or after(start, definition.deadline, definition.deadline_calendar),
        definition.even_while_waiting,
        after(start, definition.soft_deadline, definition.soft_deadline_calendar),
        origin.context,
        *origin.labels,
    )
    run.name, run.parent_id = definition.name, origin.parent_id
    run.is_step = origin.is_awaited or None
    run.step_index, run.visit, run.memo, run.parents_deadline_at = origin.position
    if start > now:
        run.memo = start_times.with_run_at(run.memo, start)
    ctx = WorkflowContext(run, definition, rows, now)
    ctx.moment = (origin.is_awaited and start_times.time_in(run.memo, "began_at")) or now
    run.sla_due_at = start_times.time_in(run.memo, "parents_sla_at")
    if definition.slas:  # Children and forks have a tick in their context too, but start anew.
        tick = None if origin.parent_id or origin.is_fork else tick_in(run.context)
        slas.start_with_run(ctx, tick or (start if start > now else ctx.own_time))
    transitions.start(ctx)
    run.awaited = origin.is_awaited and run.status not in ENDED
    return ctx


def after(start: datetime, seconds: float | None, calendar: str | None) -> datetime | None:
    if seconds is None:
        return None
    return calendars.after(calendars.read_calendar(calendar), start, timedelta(seconds=seconds))


def new_jobs(contexts: Iterable[WorkflowContext]) -> int:
    return sum(type(record) is JobRecord for ctx in contexts for record in ctx.added)


def count_jobs(load: Workload, count: int, limit: float) -> None:
    load.jobs += count
    if load.jobs > limit:
        raise OverBudget(
            f"Its workflows would begin with more than the {workload.MAX_CHILD_JOBS:,} jobs "
            "that one step can start. Start fewer, or lower the max_parallel of their first step"
        )


# Children


def start_children(contexts: Iterable[WorkflowContext], load: Workload, launch: Launch) -> None:
    """Start the children that these workflows have asked for, and move the workflows on.

    Children with the same definition share their statements. If one of them is refused, each
    parent tries by itself, so that only the parent at fault fails.
    """
    by_digest = defaultdict[str, list[Parent]](list)
    for ctx in contexts:
        request, ctx.child_request = ctx.child_request, None
        if request and ctx.is_running:  # Otherwise its step asks again when it is resumed.
            by_digest[request.digest].append((ctx, request))
    for parents in by_digest.values():
        for started in isolate_failures(
            parents,
            partial(_start_or_postpone, load, launch),
            _fail,
            lambda error: not isinstance(error, transitions.Refusal),
            halves=False,
        ):
            for (ctx, request), own in started:
                children.go_on(ctx, request, own)


def _start_or_postpone(
    load: Workload, launch: Launch, parents: list[Parent]
) -> list[tuple[Parent, Started]]:
    if load.is_full_of_jobs:
        for ctx, _ in parents:
            children.postpone(ctx)
        return []
    jobs_before = load.jobs
    try:
        return list(zip(parents, launch(parents), strict=True))
    except transitions.Refusal:
        if len(parents) > 1:  # Each will count its own jobs again.
            load.jobs = jobs_before
        raise


def _fail(parent: Parent, refusal: Exception) -> tuple[()]:
    transitions.fail_for(parent[0], refusal)
    return ()


def runs_of(ctx: WorkflowContext, request: ChildRequest) -> Iterator[NewRun]:
    origin = Origin(ctx.run.context, Labels.of(ctx.run), request.position)
    origin.parent_id, origin.is_awaited = ctx.run.id, request.are_owned
    return ((origin, state) for state in request.states())
