"""Turning what a handler has returned or raised into an outcome."""

import asyncio
import os
from datetime import datetime, timedelta
from types import TracebackType

from queuety import clock, codec
from queuety.exceptions import Fail, InvalidState, Mismatch
from queuety.jobs import lifecycle, middleware
from queuety.jobs.context import Claim, running_claim
from queuety.jobs.lifecycle import STOPPED, Ending, Outcome, RetryLater, describe
from queuety.jobs.options import timeout_error
from queuety.jobs.redaction import redacted
from queuety.worker.running import loading, main_thread, reporting
from queuety.worker.running.timeouts import Interrupted, TimedOut

#: The modules whose frames come before a handler's own in a traceback.
_CALLERS = ("queuety.worker.", middleware.__name__)

#: In a process that a handler has forked, the handler's claim.
_forked_claim: Claim | None = None


def _note_fork() -> None:
    global _forked_claim
    _forked_claim = running_claim.get(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def returned(claim: Claim, result: object) -> Outcome:
    job, returns = claim.job, claim.options.returns
    if _forked_claim is claim:
        os._exit(0)
    if claim.timed_out:  # The handler has caught the exception that was to stop it.
        return raised(claim, TimedOut())
    if not job.keeps_result or (result is None and returns == "dict"):
        return Outcome(job, Ending.SUCCEEDED)
    try:
        if returns == "dict" and not isinstance(result, dict):
            raise InvalidState(f"A step must return a dict or None, not {type(result).__name__}.")
        if returns == "bool" and not isinstance(result, bool):
            raise InvalidState(f"A condition must return a bool, not {type(result).__name__}.")
        if claim.result_type:
            result = claim.result_type.dump(result)
        label = "the step's result" if job.workflow_id else "the job's result"
        return Outcome(job, Ending.SUCCEEDED, "", "", codec.encode(result, label))
    except InvalidState as refusal:
        return refused(claim, refusal)


def refused(claim: Claim, refusal: InvalidState) -> Outcome:
    outcome = Outcome(claim.job, Ending.FAILED_FOR_GOOD, describe(refusal))
    return reporting.failure(claim, outcome, refusal)


def raised(claim: Claim, error: BaseException) -> Outcome:
    job = claim.job
    if _forked_claim is claim:  # A process that the handler forked has called `sys.exit()`.
        code = error.code if isinstance(error, SystemExit) else 1
        os._exit(code if isinstance(code, int) else int(code is not None))
    if isinstance(error, Mismatch) and _is_about_the_job(claim):
        error = redacted(error, claim)
        return Outcome.of_block(job, error, error.__cause__)
    if problem := loading.misfit_behind(claim, error):
        return Outcome.of_block(job, problem)
    _start_traceback_at_the_handler(error)
    if claim.timed_out or isinstance(error, TimedOut):
        error = timeout_error(claim.options.timeout).with_traceback(_where_it_was_stuck(error))
        outcome = Outcome.of_error(job, Ending.FAILED, error)
        outcome.timed_out = True
        return reporting.failure(claim, outcome, error)
    if isinstance(error, Interrupted):
        return Outcome(job, Ending.INTERRUPTED, STOPPED)
    may_postpone = not job.is_hook or claim.options.retries_errors
    meant = lifecycle.decisive(error)
    if isinstance(meant, RetryLater) and may_postpone and hasattr(meant, "delay"):
        return Outcome(job, Ending.POSTPONED, delay=meant.delay)
    # A durable function decides the same way each time, so another attempt would only fail too.
    is_final = isinstance(meant, Fail) or job.is_function
    ending = Ending.FAILED_FOR_GOOD if is_final else Ending.FAILED
    outcome = Outcome.of_error(job, ending, shown := redacted(error, claim))
    outcome.delay = lifecycle.least_delay(error)
    if not is_final and main_thread.note_if_needed(job.handler, error):
        outcome.ending = Ending.INTERRUPTED
        reporting.warn(job, "needs a main thread, so its handler gets a process", outcome.error)
        return outcome
    if isinstance(wait := vars(error).get("_queuety_retry_after"), timedelta):
        outcome.delay = wait
    return reporting.failure(claim, outcome, shown)


def _is_about_the_job(claim: Claim) -> bool:
    """Return whether a Mismatch should block this job. False if a user's handler raised it."""
    return not claim.was_called or claim.job.is_internal


def _where_it_was_stuck(error: BaseException) -> TracebackType | None:
    """Return the traceback of what stopped a handler, without the frames that raised it."""
    # In Python 3.11.2, `asyncio.timeout` does not name the cancellation as the cause.
    if isinstance(cancelled := error.__cause__ or error.__context__, asyncio.CancelledError):
        _start_traceback_at_the_handler(error := cancelled)
    entry = error.__traceback__
    while isinstance(error, TimedOut) and entry and entry.tb_next:
        if entry.tb_next.tb_frame.f_globals.get("__package__") == __package__:
            entry.tb_next = None
        entry = entry.tb_next
    return error.__traceback__


def _start_traceback_at_the_handler(error: BaseException) -> None:
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith(_CALLERS):
        entry = entry.tb_next
    BaseException.with_traceback(error, entry)


def timed(outcome: Outcome, started_at: datetime) -> Outcome:
    outcome.started_at, outcome.finished_at = started_at, clock.now()
    return outcome
