"""The kinds of step. To add one, write a class here and a builder method that appends it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar

from queuety import codec
from queuety.db.records import Run
from queuety.jobs.outcomes import enqueue
from queuety.statuses import ENDED, JobStatus, WorkflowStatus
from queuety.text import brief
from queuety.workflows.change import Change
from queuety.workflows.ids import as_workflow_id


class StepFailed(Exception):
    """The step cannot go on, and the workflow fails with this message."""


@dataclass(frozen=True)
class Step(ABC):
    kind: ClassVar[str]
    name: str

    @abstractmethod
    def begin(self, change: Change) -> str | None:
        """Return the step's encoded output, or arrange to be woken and return None."""

    def resume(self, change: Change) -> str | None:
        """Look again after a timer, a signal, news of another workflow, a pause or a failure."""
        return self.begin(change)

    def waiting_for(self, run: Run) -> list[str | int]:
        return []


@dataclass(frozen=True)
class Call(Step):
    """Runs a handler, as a job."""

    kind = "call"
    handler: str
    queue: str
    priority: int
    options: str

    def begin(self, change: Change) -> None:
        change.add_job(self.handler, self.options, self.queue, self.priority)

    def resume(self, change: Change) -> None:
        jobs = change.facts.unfinished_jobs(change.run)
        for job in jobs:
            if job.status is JobStatus.PENDING:
                enqueue(job, change.now)
        if not jobs:
            self.begin(change)


@dataclass(frozen=True)
class Delay(Step):
    kind = "delay"
    seconds: float

    def begin(self, change: Change) -> str | None:
        wake_at = (change.run.step_started_at or change.now) + timedelta(seconds=self.seconds)
        if wake_at <= change.now:
            return codec.EMPTY
        change.run.wake_at = wake_at
        return None


@dataclass(frozen=True)
class WaitForSignal(Step):
    kind = "wait_for_signal"
    signal: str
    result_key: str | None

    def begin(self, change: Change) -> str | None:
        if not (signal := change.consume_signal(self.signal)):
            change.run.status = WorkflowStatus.WAITING_FOR_SIGNAL
            return None
        data = codec.decode(signal.encoded_data)
        if self.result_key is not None:
            return codec.encode({self.result_key: data})
        if isinstance(data, dict):
            return codec.encode(codec.public(data))
        return codec.EMPTY if data is None else codec.encode({self.signal: data})

    def waiting_for(self, run: Run) -> list[str | int]:
        return [self.signal]


@dataclass(frozen=True)
class WaitForWorkflow(Step):
    kind = "wait_for_workflow"
    target: int | str
    result_key: str | None

    def begin(self, change: Change) -> str | None:
        target_id = self._target_id(change.run)
        if target_id == change.run.id:
            raise StepFailed(f"Workflow {target_id} cannot wait for itself")
        if not (target := change.facts.other_run(target_id)):
            raise StepFailed(f"The awaited workflow {target_id} does not exist")
        if target.status not in ENDED:
            change.run.status = WorkflowStatus.WAITING_FOR_WORKFLOWS
            change.wait_for(target_id)
            return None
        if target.status is WorkflowStatus.CANCELLED:
            raise StepFailed(f"The awaited workflow {target_id} was cancelled")
        if target.status is WorkflowStatus.FAILED:
            raise StepFailed(f"The awaited workflow {target_id} failed: {target.error_message}")
        result = codec.public(codec.decode(target.encoded_state))
        return codec.encode(result if self.result_key is None else {self.result_key: result})

    def waiting_for(self, run: Run) -> list[str | int]:
        return [self._target_id(run)]

    def _target_id(self, run: Run) -> int:
        if isinstance(self.target, int):
            return self.target
        state = codec.decode(run.encoded_state)
        if self.target not in state:
            raise StepFailed(f"The state has no key {self.target!r} to name the awaited workflow")
        if target_id := as_workflow_id(state[self.target]):
            return target_id
        found = "its value" if self.target.startswith("_") else brief(state[self.target])
        raise StepFailed(f"The state's {self.target!r} must be a workflow's id, not {found}")


KINDS: dict[str, type[Step]] = {kind.kind: kind for kind in Step.__subclasses__()}
