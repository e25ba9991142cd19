"""Running a durable function up to its next request: in a job of its own, or after a step.

After a step that this process has run, the function goes on in memory, and its request is
committed with that step's result. In every other case the engine queues a job for it, which reads
what the function has missed, or replays it from the top.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import chain

from queuety import codec
from queuety.db import database, workflows
from queuety.db.records import FUNCTION_HANDLER, JobRecord, WorkflowRecord
from queuety.db.tables import WHOLE_JOBS
from queuety.engine.definitions import read_definition
from queuety.exceptions import InvalidTransition, Mismatch, QueuetyError
from queuety.jobs.context import Claim
from queuety.jobs.lifecycle import Ending, Outcome, describe, new_job
from queuety.jobs.options import read_options
from queuety.jobs.redaction import redacted
from queuety.jobs.requests import Request
from queuety.statuses import FINAL, Role, StepStatus
from queuety.worker.functions.cache import cache
from queuety.worker.functions.execution import Execution
from queuety.worker.functions.guards import Surroundings
from queuety.worker.functions.recorded import History, Recorded
from queuety.worker.running import endings
from queuety.workflows.definition import Definition
from queuety.workflows.engine_state import EngineState, first_visit_in
from queuety.workflows.history import WAIT_KINDS, Signature, is_passed
from queuety.workflows.steps.function import FunctionInput

#: A function with fewer steps than this is quick to replay, so it is dropped when it waits.
SHORT_HISTORY = 20

#: The simulator sets this, to have functions replayed on trial. It moves the clock for a block.
at_another_time: Callable[[], AbstractContextManager[None]] | None = None


def run_job(claim: Claim) -> Outcome:
    """Run a function's job. Raise what the function raises, or Mismatch."""
    job = claim.job
    workflow_id, given = job.workflow_id or 0, _input_of(job)
    if job.role in (Role.COMPENSATION, Role.LOOK_AHEAD):
        cache.drop(workflow_id)
        if claim.is_probe:
            Surroundings.of(claim)
            return Outcome(job, Ending.PREPARED)
        replay = _unwind if job.role is Role.COMPENSATION else _look_ahead
        return Outcome(job, Ending.SUCCEEDED, output=replay(claim, given))
    failure = [Recorded.of_failure(job.visit, *given.failure)] if given.failure else []
    execution, steps = _cached(claim, given.first_visit, failure) or (None, ())
    if not execution:
        steps = chain(History.since(given.first_visit, claim).steps_before(job.visit), failure)
        arguments = _arguments(job, given, claim.state)
        make = partial(Execution, given, arguments, Surroundings.of(claim))
        execution = make()
        execution.make_copy = make if at_another_time else None
    with ExitStack() as unless_kept:
        unless_kept.callback(execution.close)
        execution.learn(given)
        execution.scope.is_silent, execution.scope.must_be_quick = claim.is_probe, False
        execution.replay(steps, job.visit)
        _replay_on_trial(execution, job, failure)
        if claim.is_probe:
            _try_request(execution)
            return Outcome(job, Ending.PREPARED)
        try:
            request = execution.request()
        except BaseException as error:  # The compensations that it has added are still stored.
            return replace(endings.raised(claim, error), output=execution.choices().written())
        unless_kept.pop_all()
    if request.compensations and request.last_visit is None:
        execution.scope.undos.visit = job.visit  # The function's start is about to be recorded.
    _keep_or_drop(workflow_id, execution, job.visit, request)
    return Outcome(job, Ending.SUCCEEDED, output=request.written())


def _input_of(job: JobRecord) -> FunctionInput:
    try:
        return FunctionInput(*json.loads(job.arguments or ""))
    except (TypeError, ValueError) as error:
        raise Mismatch(f"The job cannot be loaded. {describe(error)}") from error


def _arguments(job: JobRecord, given: FunctionInput, state: str) -> str:
    if not given.has_set_state:
        return state
    return workflows.input_at(database(), job.workflow_id or 0, job.visit)


def _cached(
    claim: Claim, first_visit: int, failure: list[Recorded]
) -> tuple[Execution, Iterable[Recorded]] | None:
    """Return the function in memory and what it has missed, if the run has followed its request."""
    if not (entry := cache.take(claim.job.workflow_id or 0)):
        return None
    execution, visit = entry.execution, claim.job.visit
    with ExitStack() as unless_kept:
        unless_kept.callback(execution.close)
        if entry.visit < first_visit:  # The run has continued as new in another process.
            return None
        history = History.since(entry.visit, claim)
        missed = (each for each in chain(history.steps_before(visit), failure) if each.output)
        first = None if history.rewinds else next(missed, None)
        if not (first and first.signature == execution.asked):
            return None
        unless_kept.pop_all()
    return execution, chain([first], missed)


def _try_request(execution: Execution) -> None:
    """Raise only Mismatch. If the function fails, a real attempt will say so."""
    try:
        execution.request()
    except Mismatch:
        raise
    except (Exception, SystemExit):
        pass


def _replay_on_trial(execution: Execution, job: JobRecord, unrecorded: list[Recorded]) -> None:
    """In the simulator, raise Mismatch if a replay on another day would ask for other steps.

    This is done at the end, at early waits and ever more rarely, so that a long loop stays quick.
    """
    if not (at_another_time and execution.make_copy and (taken := execution.steps_taken)):
        return
    if execution.awaited_kind and taken.bit_count() > 1 and not _is_dropped_to_wait(execution):
        return
    span = range(execution.given.first_visit, job.visit)
    steps = History(job.workflow_id or 0, span).steps_before(job.visit)
    patches = [name for name, is_on in execution.scope.patches.items() if is_on]
    with at_another_time(), closing(execution.make_copy()) as copy:
        copy.learn(execution.given._replace(patches=patches, seed=execution.scope.seed))
        copy.scope.is_silent = True
        copy.replay(chain(steps, unrecorded), job.visit)


@contextmanager
def replayed(
    run: WorkflowRecord, definition: Definition, history: History, *, accepts: bool = False
) -> Iterator[Execution]:
    """Replay a run in this code, without running a step. Raise Mismatch if it would be blocked."""
    memo = EngineState.read(run.memo)
    given = FunctionInput.of_run(run, definition, memo)
    job = new_job(FUNCTION_HANDLER, "{}", "", 0, run.created_at, "[]")
    job.workflow_id, job.context, job.tenant, job.role = run.id, run.context, run.tenant, Role.STEP
    job.visit = run.visit
    surroundings = Surroundings.of(Claim(job, read_options(job.options), "{}", run.deadline_at))
    given = given._replace(accepts_before=sys.maxsize) if accepts else given
    steps: Iterable[Recorded] = history.steps_before(run.visit)
    if memo.signature:
        awaited = Recorded(run.visit, Signature.read(memo.signature), None, run.created_at)
        steps = chain(steps, [awaited])
    arguments = _arguments(job, given, run.whole_state)
    with closing(Execution(given, arguments, surroundings)) as execution:
        execution.scope.is_silent = True
        execution.replay(steps, run.visit)
        if not (memo.signature or accepts):
            _try_request(execution)
        yield execution


def accept_arguments(workflow_id: object, new: Definition) -> Request | None:
    """Return the new arguments that this code gives to the recorded steps of a function's run."""
    run = workflows.find(db := database(), workflow_id)
    old = read_definition(db, run.definition_digest)
    if run.status in FINAL or old.name != new.name or not old.function:
        return None  # The upgrade refuses it, with the reason.
    try:
        history = History(run.id, range(first_visit_in(run.memo), run.visit))
        with replayed(run, new, history, accepts=True) as execution:
            choices = execution.choices()
    except QueuetyError as problem:
        raise InvalidTransition(f"Cannot upgrade workflow {run.id}: {problem}") from problem
    return Request(seed=choices.seed, accepted=choices.accepted)


def _unwind(claim: Claim, given: FunctionInput) -> str:
    """Replay an ended run, to learn its last compensations and the next job of its `finally`.

    A mismatch is reported and does not block, because cancelling is the way out of one.
    """
    job, surroundings, problem, requests = claim.job, Surroundings.of(claim), "", []
    history = History(job.workflow_id or 0, range(given.first_visit, job.visit + 1))
    arguments = _arguments(job, given, claim.state)
    # A rewind may have come between a step and the compensation that the function adds after it.
    for end in [*(mark.visit - 1 for mark in history.rewinds), job.visit]:
        steps: Iterable[Recorded] = history.steps_before(end)
        unwinds, has_gone_on = end == job.visit and bool(given.unwinding), False
        for record in map(history.whole, history.visits(range(end, end + 1))):
            last = Recorded.of(record)
            if record.status is StepStatus.LATE or is_passed(record):
                steps = chain(steps, [last])
            elif has_gone_on := bool(last.signature.kind):
                steps = chain(steps, [last._replace(output=None)])
        if has_gone_on and not unwinds:
            continue
        try:
            with closing(Execution(given, arguments, surroundings)) as execution:
                execution.scope.is_silent, execution.scope.stack = True, []
                execution.replay(steps, end)
                if unwinds:
                    since, *ids = given.unwinding
                    finished = database().get(WHOLE_JOBS, ids)
                    request, fault = execution.unwind(datetime.fromisoformat(since), finished)
                    problem = fault or problem
                else:
                    request = execution.choices()
                requests.append(request.written())
        except Mismatch as mismatch:
            problem = f"Its finally blocks and last compensations are not known. {mismatch}"
    return codec.dump([problem and str(redacted(Exception(problem), claim)), *requests])


def _look_ahead(claim: Claim, given: FunctionInput) -> str:
    """Replay a stopped run, and give it the result that it has not seen, in `given.failure`."""
    job, workflow_id = claim.job, claim.job.workflow_id or 0
    steps = History(workflow_id, range(given.first_visit, job.visit)).steps_before(job.visit)
    last = []
    if given.failure:
        signature, output, at = given.failure
        ended_at = datetime.fromisoformat(at)
        last.append(Recorded(job.visit, Signature.read(signature), codec.decode(output), ended_at))
    arguments = _arguments(job, given, claim.state)
    try:
        with closing(Execution(given, arguments, Surroundings.of(claim))) as execution:
            execution.scope.is_silent = True
            execution.replay(chain(steps, last), job.visit)
            return execution.choices().written()
    except QueuetyError:  # A job that was blocked would keep a cancelled run's clocks open.
        return Request().written()


def _is_dropped_to_wait(execution: Execution) -> bool:
    return execution.awaited_kind in WAIT_KINDS and execution.steps_taken < SHORT_HISTORY


def _keep_or_drop(workflow_id: int, execution: Execution, visit: int, request: Request) -> None:
    if not request.step or execution.awaited_kind == "continue" or _is_dropped_to_wait(execution):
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
        step = Recorded(job.visit, execution.asked, output, ended_at, len(result))
        execution.scope.must_be_quick = True  # The step's result is not recorded until it is done.
        execution.give(step, job.visit + 1)
        _replay_on_trial(execution, job, [step])
        request = execution.request()
    except BaseException:
        execution.close()
        return None
    _keep_or_drop(workflow_id, execution, job.visit + 1, request)
    return request


class GoingOn:
    """Lets the functions of a pool's steps go on, without letting them hold the steps back."""

    def __init__(self) -> None:
        #: The outcomes whose functions are running, and since when. Whoever removes one has it.
        self._held: dict[Claim, tuple[Outcome, float]] = {}

    def run(self, claim: Claim, outcome: Outcome) -> bool:
        """Add the function's request to an outcome. Return False if it was taken meanwhile."""
        if not can_go_on(outcome):
            return True
        self._held[claim] = outcome, time.monotonic()
        request = go_on(outcome)
        if not self._held.pop(claim, None):
            return False
        outcome.request = request
        return True

    def take_stuck(self, since: float) -> Iterator[tuple[Claim, Outcome]]:
        """Yield the outcomes whose functions have run since then, to be recorded without them."""
        for claim, (outcome, began) in self._held.copy().items():
            if began <= since and self._held.pop(claim, None) is not None:
                yield claim, outcome
