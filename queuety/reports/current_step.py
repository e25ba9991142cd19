"""The progress and the reason that snapshots, the admin and the command line give for a run."""

from functools import cached_property

from queuety import clock
from queuety.db import Database, activity
from queuety.db.activity import JoinCounts
from queuety.db.records import JobRecord, WorkflowRecord
from queuety.reports import moments
from queuety.reports.counting import MAX_COUNTED, Count, Excerpt
from queuety.reports.progress import Progress, reported
from queuety.reports.reasons import why_it_waits
from queuety.statuses import ENDED, WAITING, WorkflowStatus
from queuety.workflows import start_times
from queuety.workflows.steps.base import Step
from queuety.workflows.steps.waits import WaitForSignals

MAX_NAMED_WORKFLOWS = 5


class CurrentStep:
    """What a workflow's current step is doing. Each part is read only if it is needed."""

    def __init__(self, db: Database, run: WorkflowRecord, step: Step | None) -> None:
        self._db, self._run, self._step = db, run, step

    @cached_property
    def reason(self) -> str | None:
        """One sentence on why the workflow has not ended."""
        run, step = self._run, self._step
        if run.status in ENDED or not step:
            return None
        if run.status == WorkflowStatus.PAUSED:
            return "It is paused. No step starts until it is resumed."
        if run.wake_at and (clock.now() - run.wake_at).total_seconds() > 5:
            return f"No worker has woken it, though it was due at {moments.short(run.wake_at)}."
        if run_at := start_times.pending_run_at(run.memo, clock.now()):
            return f"It is to start at {moments.short(run_at)}."
        since = moments.short(run.step_started_at or run.created_at)
        until = f", until {moments.short(run.wake_at)}" if run.wake_at else ""
        # While a machine's guard or a step's condition runs, that job is the reason.
        is_parked = run.status in WAITING or not (step.events or (step.undecided and self.busy_job))
        if is_parked and (sentence := step.describe_wait(since, until)):
            count = step.quorum.needed(len(step.signals)) if isinstance(step, WaitForSignals) else 1
            return sentence + (f" It needs {count} of them." if count > 1 else "")
        # Only a fan-out can wait for jobs and for workflows at once.
        if (self._join or not self.busy_job) and (awaited := self._name_awaited()):
            return f"It has been waiting for workflow {awaited} since {since}{until}."
        return why_it_waits(self._db, self.busy_job) if self.busy_job else None

    @cached_property
    def progress(self) -> Progress | None:
        if self._run.status == WorkflowStatus.COMPLETED:
            return None
        if join := self._join:
            return Progress(join.succeeded, join.total, failed=join.failed)
        return reported(activity.progress_of_visit(self._db, self._run.id, self._run.visit))

    @cached_property
    def busy_job(self) -> JobRecord | None:
        return activity.busy_job(self._db, self._run.id, self._run.visit, self._join)

    @cached_property
    def _join(self) -> JoinCounts | None:
        fans_out = self._step and self._step.fans_out
        return activity.join_counts(self._db, self._run.id) if fans_out else None

    def _name_awaited(self) -> str:
        ids = activity.awaited_ids(self._db, self._run.id, self._run.visit, MAX_COUNTED + 1)
        awaited = Excerpt.of(ids, MAX_NAMED_WORKFLOWS, Count.within(len(ids), MAX_COUNTED))
        named = ", ".join(map("#{}".format, awaited))
        return f"{named} and {awaited.more} more" if awaited.more else named
