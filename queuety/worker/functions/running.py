"""Running a durable function up to its next request: in a job of its own, or after a step.

After a step that this process has run, the function goes on in memory, and its request is
committed with that step's result. In every other case the engine queues a job for it, which reads
what the function has missed, or replays it from the top.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from queuety import codec
from queuety.db import database, workflows
from queuety.db.records import JobRecord, StepRecord, WorkflowRecord
from queuety.exceptions import Mismatch
from queuety.jobs.context import Claim
from queuety.jobs.lifecycle import Ending, Outcome, describe
from queuety.jobs.options import read_options
from queuety.statuses import Role, StepStatus
from queuety.worker.functions import recorded
from queuety.worker.functions.cache import cache
from queuety.worker.functions.execution import Execution
from queuety.worker.functions.recorded import Recorded
from queuety.workflows.definition import Definition
from queuety.workflows.engine_state import EngineState
from queuety.workflows.functions import Request
from queuety.workflows.history import WAIT_KINDS, Signature, has_signature, line_to
from queuety.workflows.steps.function import FunctionInput

#: A function with fewer steps than this is quick to replay, so it is dropped when it waits.
SHORT_HISTORY = 20


def run_job(claim: Claim) -> Outcome:
    """Run a function's job. Raise what the function raises, or Mismatch."""
    job = claim.job
    workflow_id, given = job.workflow_id or 0, _input_of(job)
    failure = [Recorded.of_failure(job.visit, *given.failure)] if given.failure else []
    if job.role is Role.COMPENSATION:
        return Outcome(job, Ending.SUCCEEDED, output=_last_compensations(claim, given))
    execution, history = _cached(workflow_id, job.visit, failure) or (None, [])
    if not execution:
        visits = _visits(workflow_id, 0, job.visit - 1)
        execution, history = _start(given, claim.state, line_to(visits, job.visit))
        history += failure
    with _closed_on_error(execution):
        execution.add_patches(given.patches)
        execution.replay(history)
        if claim.is_probe:
            _try_request(execution)
            execution.close()
            return Outcome(job, Ending.PREPARED)
        request = execution.request()
    _keep_or_drop(workflow_id, execution, job.visit, request)
    return Outcome(job, Ending.SUCCEEDED, output=request.written())


def _input_of(job: JobRecord) -> FunctionInput:
    try:
        return FunctionInput(*json.loads(job.arguments or ""))
    except (TypeError, ValueError) as error:
        raise Mismatch(f"The job cannot be loaded. {describe(error)}") from error


def _visits(workflow_id: int, first: int, last: int) -> list[StepRecord]:
    return workflows.visits_between(database(), workflow_id, first, last) if last >= first else []


def _read(line: Sequence[StepRecord]) -> list[Recorded]:
    try:
        return recorded.read(line)
    except (TypeError, ValueError, LookupError) as error:
        raise Mismatch(f"A step of its history is damaged. {describe(error)}") from error


def _start(
    given: FunctionInput, state: str, line: Sequence[StepRecord]
) -> tuple[Execution, list[Recorded]]:
    """Return a new copy of the function, and the steps to replay to it."""
    history, execution = _read(line), Execution(given.path, state, given.began_at)
    execution.add_patches(given.patches)
    if line and not has_signature(line[0].encoded_output):
        execution.last_visit = line[0].visit  # It holds the compensations that precede any step.
    return execution, history


def _cached(
    workflow_id: int, visit: int, failure: list[Recorded]
) -> tuple[Execution, list[Recorded]] | None:
    """Return the function in memory and what it has missed, if the run has followed its request."""
    if not (entry := cache.take(workflow_id)):
        return None
    execution = entry.execution
    with _closed_on_error(execution):
        visits = _visits(workflow_id, entry.visit, visit - 1)
        missed = [*_read(line := line_to(visits, visit)), *failure]
    if len(line) == len(visits) and missed and missed[0].signature == execution.asked:
        return execution, missed
    execution.close()
    return None


@contextmanager
def _closed_on_error(execution: Execution) -> Iterator[None]:
    try:
        yield
    except BaseException:
        execution.close()
        raise


def _try_request(execution: Execution) -> None:
    """Raise only Mismatch. If the function fails, a real attempt will say so."""
    try:
        execution.request()
    except Mismatch:
        raise
    except (Exception, SystemExit):
        pass


def replay_problem(
    run: WorkflowRecord, definition: Definition, visits: list[StepRecord]
) -> str | None:
    """Return why this code would block a run, or None. No step is run."""
    try:
        memo = EngineState.read(run.memo)
        given = FunctionInput.of_run(run, definition, memo)
        execution, history = _start(given, run.whole_state, line_to(visits, run.visit - 1))
        with closing(execution):
            if memo.signature:
                awaited = Signature.read(memo.signature)
                execution.replay([*history, Recorded(run.visit, awaited, None, run.created_at)])
            else:
                execution.replay(history)
                _try_request(execution)
    except Mismatch as mismatch:
        return str(mismatch)
    return None


def _last_compensations(claim: Claim, given: FunctionInput) -> str:
    """Replay an ended run up to each step that it never went on from, to learn what to undo.

    A mismatch is reported and does not block, because cancelling is the way out of one.
    """
    job, problem, requests = claim.job, "", []
    visits = _visits(job.workflow_id or 0, 0, job.visit)
    # One that finished late counts only for the line of steps that ends with it.
    late = {each.visit: each for each in visits if each.status is StepStatus.LATE}
    marks = [each.visit for each in visits if each.status is StepStatus.REWOUND]
    for end in [*(mark - 1 for mark in marks), job.visit]:
        line = line_to(visits, end) + ([late[end]] if end in late else [])
        if _has_gone_on(visits, line, end):
            continue
        try:
            execution, history = _start(given, claim.state, line)
            with closing(execution):
                execution.replay(history)
                requests.append(execution.compensations().written())
        except Mismatch as mismatch:
            problem = str(mismatch)
    return codec.dump([problem, *requests])


def _has_gone_on(visits: list[StepRecord], line: list[StepRecord], end: int) -> bool:
    """Return whether the function asked for another step after this line, and so added to it."""
    last = line[-1].visit if line else -1
    return any(last < each.visit <= end and has_signature(each.encoded_output) for each in visits)


def _keep_or_drop(workflow_id: int, execution: Execution, visit: int, request: Request) -> None:
    waits = execution.asked and execution.asked.kind in WAIT_KINDS
    if not request.step or (waits and execution.steps_taken < SHORT_HISTORY):
        execution.close()
    else:
        cache.put(workflow_id, execution, visit)


def can_go_on(outcome: Outcome) -> bool:
    """Return whether a function in memory awaits this outcome, and may be given it unrecorded.

    If the function then crashes the process, the step runs again. So this is not done for a step
    that must not run twice, or that has been in a crash.
    """
    job = outcome.job
    entry = cache.peek(job.workflow_id or 0)
    return bool(
        entry
        and _has_asked_for(entry.execution, job)
        and outcome.ending is Ending.SUCCEEDED
        and not (outcome.recorded or outcome.is_kept or job.crashes or entry.execution.is_slow)
        and not read_options(job.options).at_most_once
    )


def _has_asked_for(execution: Execution, job: JobRecord) -> bool:
    return execution.asked is not None and execution.asked.token == job.payload


def go_on(outcome: Outcome) -> Request | None:
    """Give a step's result to its function, and return the next request.

    Return nothing if anything goes wrong. The function's own job will then meet and report it.
    """
    job = outcome.job
    if not (entry := cache.take(workflow_id := job.workflow_id or 0)):
        return None
    execution, result = entry.execution, outcome.output
    try:
        if not (execution.asked and _has_asked_for(execution, job) and outcome.finished_at):
            raise LookupError
        output, ended_at = {"result": codec.decode(result)}, outcome.finished_at
        execution.give(Recorded(job.visit, execution.asked, output, ended_at, len(result)))
        request = execution.request()
    except BaseException:
        execution.close()
        return None
    _keep_or_drop(workflow_id, execution, job.visit + 1, request)
    return request
