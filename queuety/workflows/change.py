"""One workflow's share of a transaction: its row, changed in place, and the rows to add."""

from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol

from queuety.db.jobs import HOOK_QUEUE
from queuety.db.records import (
    UNSAVED,
    EventRecord,
    JobRecord,
    Run,
    SignalRecord,
    StepRecord,
    WaitRecord,
)
from queuety.statuses import Event, Lane, Role, StepStatus

if TYPE_CHECKING:
    from queuety.workflows.definition import Definition
    from queuety.workflows.steps import Step


class Facts(Protocol):
    """What a transition may ask about beyond its own row. It does no I/O of its own."""

    def unfinished_jobs(self, run: Run) -> list[JobRecord]:
        """The jobs of the current visit that have not completed. Changes to them are saved."""

    def visit_record(self, run: Run) -> StepRecord | None:
        """The record of the current visit, if the workflow ended during it."""

    def unread_signals(self, run: Run, name: str) -> list[SignalRecord]:
        """Oldest first."""

    def other_run(self, workflow_id: int) -> Run | None:
        """Another workflow, only to be read."""

    def check_storable(self, text: str) -> None:
        """Raises InvalidState if the database could not take a value this large."""


class Change:
    __slots__ = ("added", "definition", "facts", "now", "removed", "run")

    def __init__(self, run: Run, definition: "Definition", facts: Facts, now: datetime) -> None:
        self.run = run
        self.definition = definition
        self.facts = facts
        self.now = now
        self.added: list[Any] = []
        self.removed: list[Any] = []

    @property
    def step(self) -> "Step":
        return self.definition.steps[self.run.step_index]

    @property
    def step_name(self) -> str:
        """Empty once the last step is behind it."""
        return self.step.name if self.run.step_index < len(self.definition.steps) else ""

    def log(
        self, event: Event, message: str = "", job: JobRecord | None = None, traceback: str = ""
    ) -> None:
        step_name, job_id = (job.step_name, job.id) if job else (self.step_name, None)
        self.added.append(
            EventRecord(
                UNSAVED, self.run.id, event, step_name, job_id, self.now, message, traceback
            )
        )

    def record_visit(self, status: StepStatus, output: str) -> None:
        run, now = self.run, self.now
        self.added.append(
            StepRecord(
                UNSAVED,
                run.id,
                run.visit,
                run.step_index,
                self.step.name,
                status,
                run.step_started_at or now,
                now,
                output,
            )
        )

    def reopen_visit(self) -> StepRecord | None:
        """Take back the record of the current visit, which is going to end another way."""
        if record := self.facts.visit_record(self.run):
            self.removed.append(record)
        return record

    def add_job(self, handler: str, options: str, queue: str, priority: int) -> JobRecord:
        run, now = self.run, self.now
        job = JobRecord(
            UNSAVED,
            run.id,
            run.visit,
            self.step.name,
            Role.STEP,
            Lane.SHARED,
            handler,
            options,
            queue,
            priority,
            now,
            now,
        )
        self.added.append(job)
        return job

    def owe(self, role: Role) -> None:
        """Queue the definition's hook for this role, if it has one, on the state as it is now."""
        if hook := self.definition.hooks.get(role):
            job = self.add_job(hook.handler, hook.options, HOOK_QUEUE, priority=0)
            job.role, job.lane, job.payload = role, Lane.HOOKS, self.run.encoded_state

    def keep_signal(self, name: str, data: str) -> None:
        self.added.append(SignalRecord(UNSAVED, self.run.id, name, data))
        self.run.unread_signals += 1

    def consume_signal(self, name: str) -> SignalRecord | None:
        """The oldest signal of this name."""
        if not self.run.unread_signals:
            return None
        stored = self.facts.unread_signals(self.run, name)
        if signal := next((signal for signal in stored if signal not in self.removed), None):
            self.removed.append(signal)
        else:
            fresh = (r for r in self.added if isinstance(r, SignalRecord) and r.name == name)
            if not (signal := next(fresh, None)):
                return None
            self.added.remove(signal)
        self.run.unread_signals -= 1
        return signal

    def wait_for(self, workflow_id: int) -> None:
        self.added.append(WaitRecord(UNSAVED, self.run.id, workflow_id))
