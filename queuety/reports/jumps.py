"""The jumps that a run has taken, which are read from the order of its visits."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from django.db.models import Count, OuterRef, Subquery

from queuety import codec
from queuety.models import Step, Workflow
from queuety.reports.counting import rows
from queuety.statuses import StepStatus
from queuety.workflows.definition import Definition
from queuety.workflows.history import PASSED
from queuety.workflows.steps.base import END, Edge

#: Only this many of the latest visits are read, so that a long loop does not slow the admin.
MAX_VISITS = 10_000


def jumps_taken(workflow: Workflow, definition: Definition) -> dict[int, dict[str, int]]:
    """Return, for each step's index, how often the run has jumped from there to each name."""
    names = [*definition.positions, END]
    taken = defaultdict[int, Counter[str]](Counter)
    for source, target, times in _moves(workflow):
        # A step that an upgrade has removed has a negative index.
        if (step := definition.step_at(source)) and 0 <= target < len(names):
            is_usual = Edge(names[target]) in step.edges(names[source + 1])
            if not is_usual:
                taken[source][names[target]] += times
    return {source: dict(targets) for source, targets in taken.items()}


def _moves(workflow: Workflow) -> Iterator[tuple[int, int, int]]:
    """Yield the index of a step that was left, that of the next step, and a number of times."""
    visits = rows(Step).filter(workflow=workflow).order_by()
    following = visits.filter(visit=OuterRef("visit") + 1).exclude(status=StepStatus.REWOUND)
    latest = visits.filter(visit__gte=workflow.visit - MAX_VISITS)
    moves = latest.filter(status__in=PASSED).annotate(
        target=Subquery(following.values("step_index")[:1])
    )
    counted = moves.values_list("step_index", "target").annotate(times=Count("pk"))
    yield from (move for move in counted.order_by("step_index") if move[1] is not None)
    # After the other visits the run was rewound, or is at a step that has no record yet.
    marks = latest.filter(status=StepStatus.REWOUND).values_list("visit", "encoded_output")
    targets = {visit - 1: codec.decode(mark)["left_index"] for visit, mark in marks}
    targets[workflow.visit - 1] = workflow.step_index
    for visit, source in moves.filter(visit__in=targets, target=None).values_list(
        "visit", "step_index"
    ):
        yield source, targets[visit], 1
