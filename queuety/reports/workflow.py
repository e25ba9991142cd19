"""The report on one workflow. No handler is imported for it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property

from django.db.models import Max, Q, QuerySet
from django.db.models.functions import Left

from queuety import clock, codec
from queuety.db import database
from queuety.db.tables import STEPS, WORKFLOWS
from queuety.masking import MASK, is_secret, masked
from queuety.models import (
    Artifact,
    Chunk,
    IdempotencyKey,
    Job,
    LogEvent,
    Signal,
    Step,
    Wait,
    Workflow,
)
from queuety.reports import listing, log, timeline
from queuety.reports.branches import MAX_VALUE_BYTES, TOO_LARGE, BranchReport
from queuety.reports.counting import Count, Excerpt, rows
from queuety.reports.current_step import CurrentStep
from queuety.reports.deadlines import forecasts
from queuety.reports.endings import EndingReport, is_being_undone, memo_of, visits_of
from queuety.reports.jumps import jumps_taken
from queuety.reports.log import LogLine
from queuety.reports.progress import Progress
from queuety.reports.reasons import Limit, limit_holding
from queuety.reports.timeline import TimelineEntry
from queuety.reports.values import show_encoded
from queuety.statuses import ENDED, Event, KeyKind, StepStatus, WorkflowStatus
from queuety.workflows import start_times
from queuety.workflows.definition import Definition
from queuety.workflows.history import PASSED, is_awaited_wait, signature_in, spans_to
from queuety.workflows.steps import base
from queuety.workflows.steps.awaited import RESULT
from queuety.workflows.steps.function import RunsFunction
from queuety.workflows.steps.machine import states_of
from queuety.workflows.steps.waits import Delay, WaitForDecision, WaitForEvent, waits_for

MAX_VISITS = 60
MAX_LINKS = 20
MAX_ARTIFACTS = 100
MAX_CHUNKS = 10

#: The events whose effect a rewind undoes.
_OF_A_VISIT = (
    Event.ATTEMPT_FAILED,
    Event.WORKFLOW_FAILED,
    Event.SIGNAL_RECEIVED,
    Event.OPERATOR_ACTED,
)
_STOPS = (Event.WORKFLOW_FAILED, Event.WORKFLOW_PAUSED)
_RESTARTS = (Event.WORKFLOW_RETRIED, Event.WORKFLOW_RESUMED, Event.WORKFLOW_REWOUND)


@dataclass(frozen=True, slots=True)
class Node:
    """A step of the definition, and how its latest visit went."""

    step: base.Step
    status: str
    #: "pending", "done" or "failed", if the step is to be undone.
    compensation: str | None = None
    failed_items: int = 0
    #: How often the run has jumped from the step to each other step, by that step's name.
    jumps: Mapping[str, int] = field(default_factory=dict)

    @property
    def listed_jumps(self) -> list[tuple[str, int]]:
        """The jumps for a template, in which a step called "items" would hide `jumps.items`."""
        return sorted(self.jumps.items())


def is_past_deadline(workflow: Workflow) -> bool:
    return workflow.deadline_at is not None and workflow.deadline_at <= clock.now()


class WorkflowReport:
    """The facts about one workflow. Each part is bounded, however long its history is."""

    def __init__(self, workflow: Workflow) -> None:
        self.workflow = workflow
        self.definition: Definition | None = listing.definition(workflow)
        self.step = listing.current_step(workflow)
        self.function = self.definition.function if self.definition else None
        self.ending = EndingReport(workflow, self.definition)
        self.branches = BranchReport(workflow, self.definition, self.is_discarded)
        self.is_past_deadline = is_past_deadline(workflow)
        self.is_retryable = workflow.status == WorkflowStatus.FAILED and not self.ending.is_final
        self.run_at = start_times.run_at_in(workflow.memo)
        #: The file and line at which a durable function awaits its current step.
        self.location = memo.location if (memo := memo_of(workflow)) else ""
        self._start = memo.first_visit if memo else 0
        #: When a durable function last continued as new. The report leaves out what came before.
        self.continued_at = start_times.continued_at(workflow.memo)
        self._first_visit = max(int(workflow.visit) - MAX_VISITS, self._start - 1)
        self.has_earlier_visits = self._first_visit >= 0
        self._run = WORKFLOWS.record_of(workflow)
        self._current = CurrentStep(database(), self._run, self.step)
        self._events = log.of_workflow(workflow)
        self._notes = self._events.filter(event=Event.OPERATOR_ACTED).order_by("-id")
        self._steps = visits_of(workflow)
        self._keys = rows(IdempotencyKey).filter(workflow=workflow).values_list("text", flat=True)
        self._jobs = listing.jobs().filter(workflow=workflow)

    @cached_property
    def state(self) -> str:
        return show_encoded(self.workflow.whole_state)

    @cached_property
    def idempotency_key(self) -> str | None:
        return self._keys.filter(kind=None).first()

    @cached_property
    def unique_key(self) -> str | None:
        return self._keys.filter(kind=KeyKind.UNIQUE).first()

    @cached_property
    def unread_signals(self) -> Excerpt[dict[str, object]]:
        found = rows(Signal).filter(workflow=self.workflow).order_by("name", "id")
        starts = found.values_list("name", "sent_at", Left("encoded_data", MAX_VALUE_BYTES))
        signals = [
            {"name": name, "sent_at": at, "data": MASK if self._is_private(name) else _shown(data)}
            for name, at, data in (starts[:MAX_LINKS] if self.workflow.unread_signals else ())
        ]
        return Excerpt.of(signals, None, Count(self.workflow.unread_signals))

    def _is_private(self, signal: str) -> bool:
        """Return whether a signal's data would go under a key that pages hide."""
        steps = self.definition.steps if self.definition else ()
        keys = [getattr(step, "result_key", "") for step in steps if waits_for(step, [signal])]
        return any(key and (key.startswith("_") or is_secret(key)) for key in [signal, *keys])

    @cached_property
    def awaited_events(self) -> list[str]:
        """The keys of the events that it is waiting for."""
        parts = self.step.parts if self.step and self.step.is_waiting(self._run) else ()
        waits = [each for each in parts if isinstance(each, WaitForEvent)]
        return [str(key) for each in waits for key in each.waiting_for(self.workflow.state)]

    @cached_property
    def expected_at(self) -> datetime | None:
        workflow = self.workflow
        is_forecast = workflow.deadline_at and not workflow.finished_at
        return forecasts([workflow.pk]).get(workflow.pk) if is_forecast else None

    @property
    def _status_of_current_step(self) -> str:
        workflow = self.workflow
        has_started = not start_times.pending_run_at(
            workflow.memo, workflow.finished_at or clock.now()
        )
        return workflow.status if has_started else "not started"

    # What has happened

    @cached_property
    def events(self) -> Excerpt[LogEvent]:
        return log.latest(self._events)

    @cached_property
    def log(self) -> Excerpt[LogLine]:
        lines = [
            LogLine.of(each, each.event in _OF_A_VISIT and self.is_discarded(each.visit))
            for each in self.events
        ]
        lines += self.ending.log
        return Excerpt(sorted(lines, key=lambda line: line.at), self.events.more)

    @cached_property
    def traceback(self) -> str:
        """The traceback of the attempt that failed the workflow, if an exception did."""
        if not (error := self.workflow.error_message):
            return ""
        failures = self._events.filter(event=Event.ATTEMPT_FAILED)
        if not self.function:  # A function may fail with the error of an earlier step.
            failures = failures.filter(visit=self.workflow.visit)
        attempts = failures.order_by("-id").values_list("pk", "message")[:2000]
        cause = next((pk for pk, message in attempts if message and error.startswith(message)), 0)
        return log.traceback_in(rows(LogEvent).filter(pk=cause)) if cause else ""

    @property
    def latest_action(self) -> str | None:
        """The log's note of the last thing that an operator did."""
        note = self._notes.first()
        return masked(note.message) if note else None

    @cached_property
    def _answer(self) -> LogEvent | None:
        """The note of the latest approval or rejection, unless a rewind has discarded it."""
        may_have = self.definition and self.definition.may_take_answers
        note = self._notes.filter(visit__isnull=False).first() if may_have else None
        return note if note and not self.is_discarded(note.visit) else None

    @property
    def decision(self) -> str | None:
        """Which operator gave the latest answer, and their reason."""
        return masked(self._answer.message) if self._answer else None

    @property
    def was_decided_here(self) -> bool:
        return bool(self._answer and self._answer.visit == self.workflow.visit)

    @cached_property
    def stops(self) -> list[tuple[datetime, datetime | None]]:
        """When it lay failed or paused. A stop that has not ended has no end."""
        stops: list[tuple[datetime, datetime | None]] = []
        for event in self.events:
            is_stopped = stops and not stops[-1][1]
            if event.event in _STOPS and not is_stopped:
                stops.append((event.created_at, None))
            elif event.event in _RESTARTS and is_stopped:
                stops[-1] = stops[-1][0], event.created_at
        return stops

    @cached_property
    def _kept_visits(self) -> list[range]:
        marks = self._steps.filter(status=StepStatus.REWOUND)
        return spans_to(list(map(STEPS.record_of, marks)), self.workflow.visit)

    @property
    def _kept_steps(self) -> QuerySet[Step]:
        spans = (
            Q(visit__gte=each.start, visit__lt=each.stop) for each in self._kept_visits if each
        )
        return self._steps.filter(Q(Q(pk=0), *spans, _connector=Q.OR))

    def is_discarded(self, visit: int | None) -> bool:
        """Return whether a rewind has left a visit behind."""
        return visit is not None and not any(visit in span for span in self._kept_visits)

    # Where it is

    @cached_property
    def why(self) -> str | None:
        """One sentence on why it is not moving."""
        return self._current.reason

    @cached_property
    def limit(self) -> Limit | None:
        job = self._current.busy_job if self.workflow.status == WorkflowStatus.RUNNING else None
        return limit_holding(database(), job) if job else None

    @cached_property
    def awaited(self) -> Excerpt[int]:
        found = rows(Wait).filter(workflow=self.workflow, visit=self.workflow.visit)
        return Excerpt.of_rows(found.order_by("id").values_list("target_id", flat=True), MAX_LINKS)

    @cached_property
    def progress(self) -> Progress | None:
        """The snapshot's progress, with a message that says more about a fan-out."""
        if not ((progress := self._current.progress) and self.branches.join):
            return progress
        failed = max(progress.failed, self.branches.failures_by_visit[self.workflow.visit])
        failed += self.branches.children_that_failed_the_step
        counts = {
            "failed": failed,
            "to be tried again": self.branches.awaiting_retry,
            "never run": self.branches.never_run,
        }
        others = "".join(f", {count:,} {words}" for words, count in counts.items() if count)
        noun = "calls" if self.function else "jobs"
        return replace(progress, message=f"{noun} succeeded{others}", failed=failed)

    # What it has done

    @cached_property
    def artifacts(self) -> Excerpt[Artifact]:
        found = rows(Artifact).filter(workflow=self.workflow).exclude(key__startswith="_")
        return Excerpt.of_rows(found.defer("encoded_value").order_by("key"), MAX_ARTIFACTS)

    @cached_property
    def latest_chunks(self) -> Excerpt[tuple[int, str]]:
        found = rows(Chunk).filter(workflow=self.workflow).order_by("-position")
        starts = found.values_list("position", Left("encoded_value", MAX_VALUE_BYTES))[:MAX_CHUNKS]
        chunks = [(position, _shown(text)) for position, text in list(starts)[::-1]]
        return Excerpt.of(chunks, None, Count(chunks[-1][0] if chunks else 0))

    @cached_property
    def _visits(self) -> list[Step]:
        found = self._steps.filter(visit__gt=self._first_visit)
        found = found.defer("undo_state", "encoded_output")
        found = found.annotate(is_undoable=Q(undo_state__isnull=False))
        return list(found.annotate(start_of_output=Left("encoded_output", MAX_VALUE_BYTES)))

    @cached_property
    def _sample(self) -> list[Job]:
        """The jobs of the latest visits, with only the first of each join."""
        visits = range(max(0, self._first_visit + 1), self.workflow.visit + 1)
        parts = (Q(visit__in=visits, item=None), Q(visit__in=visits, item__lte=0))
        return [job for part in parts for job in self._jobs.filter(part)[:500]]

    @cached_property
    def timeline(self) -> list[TimelineEntry]:
        return timeline.entries(
            self.workflow, self.definition, self._visits, self._sample, self.events
        )

    @cached_property
    def outputs(self) -> dict[int, str]:
        """What each visit added to the state, as an operator may see it."""
        return {
            visit.visit: _shown(timeline.start_of(visit))
            for visit in self._visits
            if visit.status != StepStatus.REWOUND
        }

    @cached_property
    def _latest_visits(self) -> list[tuple[int, str, int]]:
        """The latest visit for each step and status, in the order in which they happened."""
        found = self._kept_steps.values_list("step_index", "status").annotate(last=Max("visit"))
        return list(found.order_by("last"))

    @cached_property
    def nodes(self) -> list[Node]:
        if self.function:
            return self._awaited_nodes()
        workflow, steps = self.workflow, self.definition.steps if self.definition else ()
        visits = {
            index: (self._status_of(status, visit), visit)
            for index, status, visit in self._latest_visits
        }
        if workflow.status not in ENDED or workflow.step_index not in visits:
            visits[workflow.step_index] = self._status_of_current_step, workflow.visit
        first, nodes = 0 if 0 in visits else self._first_step(), []
        jumps = jumps_taken(workflow, self.definition) if self.definition else {}
        for n, step in enumerate(steps):
            behind = "inherited" if n < first else "skipped"
            unvisited = behind if n < workflow.step_index else "not started"
            status, visit = visits.get(n, (unvisited, -1))
            compensation = self.ending.compensations.get(step.name)
            failures = self.branches.failures_by_visit[visit]
            nodes.append(Node(step, status, compensation, failures, jumps.get(n, {})))
        return nodes

    def _awaited_nodes(self) -> list[Node]:
        """Return the latest steps that a durable function has taken, and what it awaits now."""
        workflow, failures = self.workflow, self.branches.failures_by_visit
        nodes: dict[int, Node] = {}
        for visit in sorted(self._visits, key=lambda each: each.visit):
            if visit.status == StepStatus.REWOUND or self.is_discarded(visit.visit):
                continue
            output = timeline.start_of(visit)
            step = Delay(visit.name, 0) if is_awaited_wait(output) else RunsFunction(visit.name)
            status = self._status_of(visit.status, visit.visit)
            undo = self.ending.compensations.get(visit.name) if vars(visit)["is_undoable"] else None
            nodes[visit.visit] = Node(step, status, undo, failures[visit.visit])
        if self.step and workflow.visit not in nodes:
            status = self._status_of_current_step
            nodes[workflow.visit] = Node(self.step, status, None, failures[workflow.visit])
        return list(nodes.values())

    def _status_of(self, status: str, visit: int) -> str:
        if status == StepStatus.COMPLETED and visit in self._rejections:
            return "rejected"
        return "finished late" if status == StepStatus.LATE else status

    @cached_property
    def _rejections(self) -> set[int]:
        """The visits to a decision that ended in a rejection, after which the run went on."""
        found = set()
        for visit in self._visits:
            output = timeline.start_of(visit)
            step = self.definition.step_at(visit.step_index) if self.definition else None
            is_awaited = self.function and is_awaited_wait(output)
            if isinstance(step, WaitForDecision) or (
                is_awaited and signature_in(output).kind == "decision"
            ):
                answer = codec.decode(output) if len(output) < MAX_VALUE_BYTES else {}
                if (
                    answer.get(getattr(step, "result_key", RESULT), answer).get("outcome")
                    == "rejected"
                ):
                    found.add(visit.visit)
        return found

    def _first_step(self) -> int:
        """Return the index of the step at which a fork began, or 0 for any other workflow."""
        # The original logs a fork on its current visit, and the copy before it has one.
        origin = self._events.filter(event=Event.WORKFLOW_FORKED, visit=None)
        first = self._steps.order_by("visit").values_list("step_index", flat=True).first()
        start = self.workflow.step_index if first is None else first
        return int(start) if start and origin.exists() else 0

    # Where it can go back to

    @cached_property
    def _passed(self) -> dict[str, int]:
        """The latest visit that got past each step, by the step's name and latest first."""
        if self.function:
            taken = self._kept_steps.filter(status__in=PASSED).exclude(encoded_output=codec.EMPTY)
            found = dict(taken.values_list("name").annotate(last=Max("visit")).order_by("-last"))
            found.setdefault(self.workflow.name, self._start - 1)  # It is the function's start.
            return found
        steps = self.definition.steps if self.definition else ()
        passed = {n: visit for n, status, visit in self._latest_visits if status in PASSED}
        latest_first = sorted(passed, key=passed.__getitem__, reverse=True)
        return {steps[n].name: passed[n] for n in latest_first if 0 <= n < len(steps)}

    @cached_property
    def last_visit(self) -> float:
        """The visit after which it completed, or infinity if it has not."""
        if self.workflow.status != WorkflowStatus.COMPLETED:
            return math.inf
        taken = self._steps.exclude(status=StepStatus.REWOUND).order_by("-visit")
        taken = taken.exclude(encoded_output=codec.EMPTY) if self.function else taken
        return next((each for each in taken.values_list("visit", flat=True)[:1]), self._start - 1)

    @cached_property
    def rewind_points(self) -> list[str]:
        """The steps that it has got past, and after which something would run, latest first."""
        return [name for name, visit in self._passed.items() if visit < self.last_visit]

    @cached_property
    def fork_points(self) -> list[str]:
        """The steps after which a fork can start. An empty name stands for where it is now."""
        if not self.definition:
            return []
        steps, workflow = self.definition.steps, self.workflow
        undone_from = math.inf
        if is_being_undone(workflow):
            undoable = self._steps.filter(undo_state__isnull=False, status__in=PASSED)
            undone_from = min(
                undoable.order_by("visit").values_list("visit", flat=True)[:1], default=math.inf
            )
        points = {"": workflow.visit - 1} | self._passed
        has_run_out = workflow.step_index >= len(steps) and not states_of(self.definition)
        last = workflow.visit - 1 if has_run_out else math.inf
        return [name for name, visit in points.items() if visit < min(undone_from, last)]


def _shown(start: str) -> str:
    return show_encoded(start) if len(start) < MAX_VALUE_BYTES else TOO_LARGE
