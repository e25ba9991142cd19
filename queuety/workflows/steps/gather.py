"""`durable.gather`: a batch whose calls may be of workflows as well as of jobs.

A running child is noted in the memo. Once it has ended, its result is stored as a finished job,
so that the memo stays as small as the window, and all the results are read in one way.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from queuety import codec
from queuety.db.records import UNSAVED, BranchResult, JobRecord, JoinRecord, StepRecord
from queuety.jobs import lifecycle
from queuety.statuses import ENDED, Cancellation, JobStatus, WorkflowStatus
from queuety.workflows.context import WorkflowContext
from queuety.workflows.definition import JobSpec
from queuety.workflows.steps import children
from queuety.workflows.steps.awaited import RESULT, Awaited, Child
from queuety.workflows.steps.base import StepFailed
from queuety.workflows.steps.fan_out import Batch, pages, value_of
from queuety.workflows.steps.function import ask_again
from queuety.workflows.transitions import wake

#: The handler of the finished job that keeps a child's result.
CHILD_HANDLER = "queuety.child"
_ENDED_CHILD = JobSpec(CHILD_HANDLER, None, "{}")

#: The keys of the memo's notes that list children: those that are running, those that have failed
#: the step, and those that a retry will replace once they have stopped.
_RUNNING, _FAILED, _REPLACED = "running", "failed", "replaced"


def _listed(ctx: WorkflowContext, key: str) -> list[list[int]]:
    """Return the id, the index among the calls and the position in `workflows` of each child."""
    found: list[list[int]] = ctx.memo.notes.get(key, [])
    return found


def _ids(ctx: WorkflowContext, *keys: str) -> list[int]:
    return [each[0] for key in keys for each in _listed(ctx, key)]


def _note(ctx: WorkflowContext, key: str, more: list[list[int]]) -> None:
    if more:
        ctx.memo.notes.setdefault(key, []).extend(more)


def _note_end(ctx: WorkflowContext, at: datetime | None) -> None:
    """Keep the time at which the last call ended, since calls are not counted in that order."""
    if at and not (
        (known := ctx.memo.notes.get("ended_at")) and datetime.fromisoformat(known) > at
    ):
        ctx.memo.notes["ended_at"] = at.isoformat()


@dataclass(frozen=True)
class Gather(Awaited, children.Parent, Batch):
    """An item's position is an index into `tasks`. If negative, `~position` is in `workflows`."""

    kind = "gather"
    workflows: Sequence[Child] = ()

    def start(self, ctx: WorkflowContext, arguments: str) -> str | None:
        if self.workflows and ctx.rows.workload.is_full:
            return ask_again(ctx)
        return self._begin_with(ctx, codec.EMPTY, arguments.split("\n") if arguments else [])

    def restart(self, ctx: WorkflowContext, arguments: str, failed: StepRecord) -> str | None:
        items, earlier = arguments.split("\n"), ctx.rows.results(ctx.run, failed.visit)
        done = {n: each for n, each in earlier.items() if each.status is JobStatus.COMPLETED}
        join = JoinRecord(UNSAVED, ctx.run.id, len(items), len(codec.EMPTY), codec.EMPTY)
        join.succeeded = len(done)
        join.queued = min(len(items), max(len(earlier), len(done) + self._window(join)))
        for index, each in done.items():
            self._keep_ended(ctx, index, JobStatus.COMPLETED).result = each.result
        children_of = {
            n: codec.load(each.result)
            for n, each in earlier.items()
            if n not in done and each.result
        }
        self._retry_children(ctx, list(children_of.values()))
        self._replace_children(ctx)
        ctx.wait_for(_ids(ctx, _RUNNING), owns=True)
        left = (n for n in range(join.queued) if n not in done and n not in children_of)
        self._add_items(ctx, {n: items[n] for n in left})
        ctx.added += [join, *pages(ctx.run.id, items, join.queued)]
        return None

    def begin(self, ctx: WorkflowContext) -> str | None:
        return ask_again(ctx)

    def _add_items(self, ctx: WorkflowContext, items: dict[int, str]) -> None:
        states, jobs = defaultdict[int, dict[int, str]](dict), {}
        for index, item in items.items():
            position, arguments = self._split(item)
            if position < 0:
                states[~position][index] = arguments
            else:
                jobs[index] = item
        for position, by_index in states.items():
            self._start_children(ctx, position, by_index)
        super()._add_items(ctx, jobs)

    def _start_children(self, ctx: WorkflowContext, position: int, states: dict[int, str]) -> None:
        request = self.workflows[position].request(ctx, list(states.values()))
        ids, ended = started = ctx.rows.start_now(ctx, request)
        children.note_started(ctx, request, started)
        _note(ctx, _RUNNING, [[i, index, position] for i, index in zip(ids, states, strict=True)])
        if over := [i for i in ids if i in ended]:
            ctx.wait_for(over, owns=True)  # These waits are due at once, and resume the step.

    def resume(self, ctx: WorkflowContext) -> str | None:
        # The end of each child resumes the step, and counting every job then would be quadratic.
        if ctx.memo.notes.pop("must_recount", False) or not (join := ctx.join):
            output = super().resume(ctx)
            if output is not None or not (join := ctx.join):
                return output
        self._replace_children(ctx)
        return self._review(ctx, join, self._collect_children(ctx, join))

    def job_succeeded(self, ctx: WorkflowContext, job: JobRecord, result: str) -> str | None:
        _note_end(ctx, ctx.moment)
        return super().job_succeeded(ctx, job, result)

    def job_buried(self, ctx: WorkflowContext, job: JobRecord) -> str | None:
        _note_end(ctx, ctx.moment)
        return super().job_buried(ctx, job)

    def _replace_children(self, ctx: WorkflowContext) -> None:
        locked = ctx.rows.lock_others(ids := _ids(ctx, _REPLACED))
        if ids and not children.wait_until_stopped(ctx, ids, locked):
            for child_id, index, position in ctx.memo.notes.pop(_REPLACED):
                if child := locked.get(child_id):
                    self._start_children(ctx, position, {index: ctx.rows.first_state(child.run)})
                else:  # It has been deleted, which the next look reports as its failure.
                    _note(ctx, _RUNNING, [[child_id, index, position]])

    def _collect_children(self, ctx: WorkflowContext, join: JoinRecord) -> str | None:
        """Count the children that have ended, and return the first error among them."""
        outcomes, error = ctx.rows.outcomes_of(_ids(ctx, _RUNNING)), None
        completed = [i for i, each in outcomes.items() if each.status is WorkflowStatus.COMPLETED]
        states = ctx.rows.public_states_of(completed)
        _note_end(ctx, ctx.rows.last_end_of(outcomes))
        for noted in ctx.memo.notes.pop(_RUNNING, []):
            child_id, index, position = noted
            if child_id in states:
                result = self.workflows[position].result_in(states[child_id])
                self._keep_ended(ctx, index, JobStatus.COMPLETED).result = result
                join.succeeded += 1
                join.result_size += len(result)
            elif (outcome := outcomes.get(child_id)) and outcome.status not in ENDED:
                _note(ctx, _RUNNING, [noted])
            elif join.failed < self._allowed_failures(join):
                self._keep_failed(ctx, noted, children.failure_of(child_id, outcome))
                join.failed += 1
            else:
                _note(ctx, _FAILED, [noted])
                error = error or children.failure_of(child_id, outcome)
        if running := _ids(ctx, _RUNNING):
            ctx.wait_for(running, owns=True)
        return error

    def _keep_ended(self, ctx: WorkflowContext, index: int, status: JobStatus) -> JobRecord:
        job = ctx.add_job(_ENDED_CHILD, index)
        lifecycle.hold(job)
        job.status, job.finished_at, job.attempts = status, ctx.now, 1
        return job

    def _keep_failed(self, ctx: WorkflowContext, noted: list[int], error: str) -> None:
        job = self._keep_ended(ctx, noted[1], JobStatus.BURIED)
        job.error_message, job.result = error, codec.dump(noted)  # So that `restart` can retry it.

    def _review(
        self, ctx: WorkflowContext, join: JoinRecord, cause: str | None = None
    ) -> str | None:
        """After one failure too many, start nothing more. Fail once what was started has ended."""
        notes, failed = ctx.memo.notes, join.failed + len(_listed(ctx, _FAILED))
        if "ended_at" in notes:
            ctx.moment = datetime.fromisoformat(notes["ended_at"])
        if cause and "error" not in notes and failed > self._allowed_failures(join):
            notes["error"] = self._explain_loss(join, cause)
            ctx.bury_pending_jobs(Cancellation.NOT_NEEDED)
        if "error" not in notes:
            return super()._review(ctx, join)
        if _ids(ctx, _RUNNING, _REPLACED) or any(job.worker_id for job in ctx.unfinished_jobs()):
            return None
        raise StepFailed(notes["error"])

    def needs(self, ctx: WorkflowContext, job: JobRecord) -> bool:
        return "error" not in ctx.memo.notes and super().needs(ctx, job)

    def job_dropped(self, ctx: WorkflowContext) -> None:
        wake(ctx)  # After a failure, the step may have waited only for that job.

    def _gather(self, ctx: WorkflowContext, total: int) -> str | None:
        found = ctx.rows.results(ctx.run) if total else {}
        for job in ctx.added:
            if type(job) is JobRecord and job.item is not None and job.visit == ctx.run.visit:
                found[job.item] = BranchResult(job.status, job.result, job.error_message)
        output = codec.under(RESULT, codec.listed(value_of(found.get(n)) for n in range(total)))
        errors: list[Any] = [
            [index, each.error_message]
            for index, each in sorted(found.items())
            if each.status is JobStatus.BURIED
        ]
        return codec.merge(output, codec.encode({"errors": errors})) if errors else output

    def own_children(self, ctx: WorkflowContext) -> list[int]:
        return _ids(ctx, _RUNNING, _FAILED, _REPLACED)

    def unpause(self, ctx: WorkflowContext) -> None:
        ctx.memo.notes["must_recount"] = True
        super().unpause(ctx)

    def retry(self, ctx: WorkflowContext) -> None:
        for job in ctx.unfinished_jobs():
            if job.handler != _ENDED_CHILD.handler:
                lifecycle.refresh_attempts(job, ctx.now)
        keys = (_RUNNING, _FAILED, _REPLACED)
        every = [noted for key in keys for noted in _listed(ctx, key)]
        ctx.memo.notes, ctx.memo.child_is_unsettled = {"must_recount": True}, False
        self._retry_children(ctx, every)

    def _retry_children(self, ctx: WorkflowContext, every: list[list[int]]) -> None:
        locked = ctx.rows.lock_others([noted[0] for noted in every])
        for noted in every:
            _note(ctx, _RUNNING if children.retry(locked.get(noted[0])) else _REPLACED, [noted])

    def leave(self, ctx: WorkflowContext) -> None:
        for noted in _listed(ctx, _FAILED):
            self._keep_failed(ctx, noted, "The child workflow failed")
        ctx.memo.notes = {}
        super().leave(ctx)
