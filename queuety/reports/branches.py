"""Which items of a workflow's fan-outs, and which of its children, have failed."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from django.db.models.functions import Left

from queuety import codec
from queuety.jobs.options import read_options
from queuety.masking import MASK, is_secret, masked
from queuety.models import Job, Join, LogEvent, Step, Workflow
from queuety.reports import listing, log, values
from queuety.reports.counting import Count, Excerpt, rows
from queuety.reports.endings import memo_of
from queuety.statuses import ENDED, Event, JobStatus, Role, WorkflowStatus
from queuety.workflows.definition import Definition
from queuety.workflows.steps.gather import CHILD_HANDLER
from queuety.workflows.workload import MAX_CHILDREN

MAX_LISTED = 20
#: The failed items of a workflow are found from this many of its latest failed attempts.
MAX_ATTEMPTS = 5000
MAX_VALUE_BYTES = 2**15
TOO_LARGE = "Too large to show here."


@dataclass(frozen=True, slots=True)
class FailedBranch:
    """An item of a fan-out, a branch, or a child workflow."""

    id: int
    #: The name of its step, or of the child.
    name: str
    index: int
    value: str
    error: str
    #: Whether a rewind has gone back to before it.
    is_discarded: bool = False


class BranchReport:
    def __init__(
        self, workflow: Workflow, definition: Definition | None, is_discarded: Callable[[int], bool]
    ) -> None:
        self._workflow, self._is_discarded = workflow, is_discarded
        self._steps = {step.name: step for step in definition.steps} if definition else {}
        self._fans_out = bool(definition and definition.may_fan_out)
        self._children = listing.workflows().filter(parent=workflow)

    # Items

    @cached_property
    def join(self) -> Join | None:
        joins = rows(Join).filter(workflow=self._workflow).defer("encoded_state")
        return joins.first() if self._fans_out else None

    @cached_property
    def _attempted(self) -> tuple[list[Job], bool]:
        """The items that have had a failed attempt, and whether that is all of them.

        They are found from the log, so that the cost does not grow with the items that succeeded.
        """
        if not self._fans_out:
            return [], True
        failures = log.of_workflow(self._workflow).filter(
            event__in=(Event.ATTEMPT_FAILED, Event.ATTEMPT_INTERRUPTED)
        )
        ids = list(failures.order_by("-id").values_list("job", flat=True)[: MAX_ATTEMPTS + 1])
        items = rows(Job).filter(pk__in=set(ids[:MAX_ATTEMPTS]), item__gte=0, role=Role.STEP)
        wanted = items.exclude(status=JobStatus.COMPLETED).exclude(
            listing.CANCELLED, status=JobStatus.BURIED
        )
        found = wanted.only("visit", "item", "step_name", "status").order_by("-visit", "item")
        return list(found), len(ids) <= MAX_ATTEMPTS

    @cached_property
    def _failed(self) -> list[Job]:
        return [job for job in self._attempted[0] if job.status == JobStatus.BURIED]

    @cached_property
    def failed_items(self) -> Excerpt[FailedBranch]:
        first = listing.jobs().filter(pk__in=[job.pk for job in self._failed[:MAX_LISTED]])
        first = first.annotate(given=Left("arguments", MAX_VALUE_BYTES)).order_by("-visit", "item")
        listed = [
            FailedBranch(
                job.pk,
                job.step_name,
                job.item or 0,
                self._item(job),
                masked(job.error_message),
                self._is_discarded(job.visit),
            )
            for job in first
        ]
        total = Count.at_least(len(self._failed), is_exact=self._attempted[1])
        return Excerpt.of(listed, MAX_LISTED, total)

    def _item(self, job: Job) -> str:
        if not (given := vars(job)["given"]):
            return str(job.handler).rpartition(".")[2]
        if len(given) >= MAX_VALUE_BYTES:
            return TOO_LARGE
        if read_options(job.options).takes == "call":
            return values.show_arguments(job.handler, given, None)
        with suppress(LookupError, ValueError, TypeError):
            for key, item in codec.public(self._steps[job.step_name].item_in(given)).items():
                return MASK if is_secret(key) else values.show(item, None)
        return ""

    @cached_property
    def failures_by_visit(self) -> Counter[int]:
        return Counter(job.visit for job in self._failed)

    @property
    def awaiting_retry(self) -> int:
        """The items of the current step that have had a failed attempt, and have more to come."""
        current = (job for job in self._attempted[0] if job.visit == self._workflow.visit)
        return sum(job.status != JobStatus.BURIED for job in current)

    @cached_property
    def never_run(self) -> int:
        """The items of the step at which the workflow ended that had no attempt."""
        if not (self._workflow.status in ENDED and (join := self.join)):
            return 0
        jobs = rows(Job).filter(workflow=self._workflow, visit=self._workflow.visit, item__gte=0)
        unstarted = jobs.filter(attempts=0).exclude(handler=CHILD_HANDLER)
        return int(join.total - join.queued + unstarted.count())

    @cached_property
    def children_that_failed_the_step(self) -> int:
        """A gather's counts leave these out, so that a retry can run them again."""
        memo = memo_of(self._workflow)
        return len(memo.notes.get("failed", ())) if memo and self.join else 0

    # Children

    @cached_property
    def _child_statuses(self) -> list[tuple[int, str]]:
        """The id and status of each child, oldest first."""
        return sorted(self._children.values_list("pk", "status")[: MAX_CHILDREN + 1])

    @cached_property
    def child_counts(self) -> dict[str, Count]:
        is_exact = len(self._child_statuses) <= MAX_CHILDREN
        counts = Counter(status for _, status in self._child_statuses)
        return {status: Count.at_least(n, is_exact=is_exact) for status, n in counts.most_common()}

    @cached_property
    def children(self) -> Excerpt[Workflow]:
        first = [pk for pk, _ in self._child_statuses[:MAX_LISTED]]
        found = list(listing.workflows().filter(pk__in=first).order_by("pk"))
        return Excerpt.of(found, MAX_LISTED, Count.within(len(self._child_statuses), MAX_CHILDREN))

    @cached_property
    def failed_children(self) -> Excerpt[FailedBranch]:
        failed = [pk for pk, status in self._child_statuses if status == WorkflowStatus.FAILED]
        starts = rows(LogEvent).filter(
            workflow__in=failed[:MAX_LISTED], event=Event.WORKFLOW_STARTED
        )
        states = dict(starts.values_list("workflow", Left("encoded_state", MAX_VALUE_BYTES)))
        listed = [
            FailedBranch(
                child.pk,
                child.name,
                bisect_left(self._child_statuses, (child.pk,)),
                self._own_state(states.get(child.pk) or codec.EMPTY),
                masked(child.error_message or ""),
                self._was_started_by_a_discarded_visit(child),
            )
            for child in listing.workflows().filter(pk__in=failed[:MAX_LISTED]).order_by("pk")
        ]
        return Excerpt.of(listed, MAX_LISTED, self.child_counts.get(WorkflowStatus.FAILED))

    def _was_started_by_a_discarded_visit(self, child: Workflow) -> bool:
        visits = rows(Step).filter(workflow=self._workflow, started_at__lte=child.created_at)
        ended_later = visits.filter(finished_at__gte=child.created_at).order_by("visit")
        return any(map(self._is_discarded, ended_later.values_list("visit", flat=True)[:1]))

    def _own_state(self, first_state: str) -> str:
        """Format what a child started with, leaving out what it shares with its parent."""
        if len(first_state) >= MAX_VALUE_BYTES:
            return TOO_LARGE
        try:
            inherited, state = self._parent_state, codec.decode(first_state)
        except Exception:
            return values.UNREADABLE
        own = {key: each for key, each in state.items() if inherited.get(key, ...) != each}
        return values.show(own, None) if own else ""

    @cached_property
    def _parent_state(self) -> codec.State:
        return dict(codec.decode(rows(Workflow).get(pk=self._workflow.pk).whole_state))
