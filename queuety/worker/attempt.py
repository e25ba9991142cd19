"""One attempt at a job: calls its handler, and turns whatever happens into an outcome."""

import asyncio
import inspect
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.db import transaction

from queuety import clock, codec, signals
from queuety.conf import settings
from queuety.db import Database, database
from queuety.db.records import JobRecord
from queuety.exceptions import Fail, InvalidState, QueuetyError
from queuety.jobs import artifacts, calling, handlers, middleware
from queuety.jobs.arguments import Arguments, read
from queuety.jobs.context import Claim, running_claim
from queuety.jobs.outcomes import STOPPED, Ending, Outcome, RetryLater, describe
from queuety.statuses import Role
from queuety.worker import preparing
from queuety.worker.watching import may_start
from queuety.workflows import notices
from queuety.workflows.announcements import announce
from queuety.workflows.settling import Unwanted, settle_with_its_writes

Unfinished = Coroutine[Any, Any, Outcome]

UNWANTED = (
    "Its writes were rolled back, because its workflow had ended. "
    "To end its own workflow, an atomic step raises queuety.Fail"
)

_KEEP_RESULTS = (Role.STEP, Role.JOB)

logger = logging.getLogger("queuety.jobs")


class Interrupted(BaseException):
    """Raised into a handler by a worker that cannot wait for it any longer."""


class TimedOut(Interrupted):
    """The same, at its `timeout`."""


class _Undo(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def attempt(claim: Claim, now: Callable[[], datetime]) -> Outcome | Unfinished:
    """Call it in a context of its own. For an async handler, await what it returns."""
    job, started_at = claim.job, now()
    running_claim.set(claim)
    try:
        if claim.options.unreadable:
            raise QueuetyError(f"This worker cannot read the job's options: {job.options}")
        handler, options = handlers.find(job.handler), claim.options
        arguments = _arguments(claim)
        if preparing.is_needed(job, options):
            row = preparing.prepared(job, handler, arguments)
            return Outcome(job, Ending.PREPARED, prepared=row)
        if options.atomic:
            outcome = _atomically(claim, partial(_call, claim, handler, arguments), started_at)
        elif not may_start(claim):
            return Outcome(job, Ending.UNSTARTED)
        else:
            result = _call(claim, handler, arguments)
            if type(result) is not dict and result is not None and inspect.isawaitable(result):
                return _await(claim, result, started_at)
            outcome = _returned(claim, result)
    except BaseException as error:
        outcome = _raised(job, error)
    outcome.started_at, outcome.finished_at = started_at, now()
    return outcome


def _arguments(claim: Claim) -> Arguments:
    job = claim.job
    if claim.options.takes == "call":
        return read(job.arguments or "")
    state = codec.decode(claim.state)
    given = [state if job.role is Role.STEP else codec.public(state)]
    return given + codec.decode(job.arguments) if job.arguments else given, {}


def _call(claim: Claim, handler: Callable[..., Any], arguments: Arguments) -> Any:
    if signals.job_started.receivers:
        notices.tell_of_start(claim.job)
    if handlers.stand_ins:
        handler = handlers.stand_ins.get(claim.job.handler, handler)
    if runner := claim.options.runner:
        handler = handlers.find(runner)(handler, claim.job)
    if settings().middleware:
        return middleware.call(middleware.Run(claim, handler, *arguments))
    return calling.call(claim, handler, *arguments)


async def _await(claim: Claim, result: Awaitable[object], started_at: datetime) -> Outcome:
    if inspect.iscoroutine(result) and time.monotonic() >= claim.start_by:
        result.close()  # Another handler has blocked the loop.
        return Outcome(claim.job, Ending.UNSTARTED)
    running_claim.set(claim)
    limit = asyncio.timeout(claim.options.timeout)
    try:
        async with limit:
            outcome = _returned(claim, await result)
    except BaseException as error:
        outcome = _raised(claim.job, error)
    if limit.expired():
        # Cancelling does not stop a sync call that it awaited. If that hangs, so does this, and
        # the supervisor goes on to stop the process.
        await sync_to_async(time.monotonic)()
        outcome = replace(Outcome.of_timeout(claim.job, Ending.FAILED), traceback=outcome.traceback)
    return _timed(outcome, started_at)


def _atomically(claim: Claim, call: Callable[[], object], started_at: datetime) -> Outcome:
    """If a commit raises but went through, the token is spent and the failure will be ignored."""
    db, job, called = database(), claim.job, False
    try:
        with _transaction(db, claim):
            db.reserve_writing()
            if not may_start(claim):
                return Outcome(job, Ending.UNSTARTED)
            called, claim.revoke = True, db.revoke
            try:
                outcome = _timed(_returned(claim, call()), started_at)
            except BaseException as error:
                outcome = _raised(job, error)
            claim.revoke = None
            if outcome.ending is not Ending.SUCCEEDED:
                raise _Undo(outcome)
            with db.together():
                store = settle_with_its_writes(db, outcome)
    except _Undo as undone:
        return undone.outcome
    except Unwanted:
        return Outcome(job, Ending.FAILED, UNWANTED)
    except InvalidState as refusal:
        return Outcome(job, Ending.FAILED_FOR_GOOD, describe(refusal))
    except Exception as error:
        if db.is_contention(error):
            ending = Ending.INTERRUPTED if called else Ending.UNSTARTED
            return Outcome(job, ending, describe(error) if called else "")
        if not called and db.is_transient(error):
            _log(job, "could not start", describe(error))
            return Outcome(job, Ending.POSTPONED, delay=timedelta(seconds=1))
        raise
    announce(store)
    outcome.recorded = True
    return outcome


@contextmanager
def _transaction(db: Database, claim: Claim) -> Iterator[None]:
    """An `on_commit` callback that raises does not undo the commit, and so is no failure."""
    committed, is_outermost = [], not db.in_transaction
    try:
        with transaction.atomic(db.alias):
            if is_outermost:
                transaction.on_commit(lambda: committed.append(True), db.alias)
            try:
                yield
            except Exception:
                artifacts.discard(claim.files)
                raise
    except Exception as error:
        if not committed:
            raise
        _log(claim.job, "has committed, but an on_commit callback failed", describe(error), error)


def _returned(claim: Claim, result: object) -> Outcome:
    job, returns = claim.job, claim.options.returns
    if job.role not in _KEEP_RESULTS or (result is None and returns == "dict"):
        return Outcome(job, Ending.SUCCEEDED)
    try:
        if returns == "dict" and not isinstance(result, dict):
            raise InvalidState(f"A step must return a dict or None, not {type(result).__name__}.")
        if returns == "bool" and not isinstance(result, bool):
            raise InvalidState(f"A condition must return a bool, not {type(result).__name__}.")
        label = "the step's result" if job.workflow_id else "the job's result"
        return Outcome(job, Ending.SUCCEEDED, "", "", codec.encode(result, label))
    except InvalidState as refusal:
        return Outcome(job, Ending.FAILED_FOR_GOOD, describe(refusal))


def _raised(job: JobRecord, error: BaseException) -> Outcome:
    if isinstance(error, TimedOut):
        outcome = Outcome.of_timeout(job, Ending.FAILED)
        _log(job, "failed", outcome.error)
        return outcome
    if isinstance(error, Interrupted):
        return Outcome(job, Ending.INTERRUPTED, STOPPED)
    if isinstance(error, RetryLater) and not job.is_hook and hasattr(error, "delay"):
        return Outcome(job, Ending.POSTPONED, delay=error.delay)
    deliberate = isinstance(error, Fail)
    _start_traceback_at_the_handler(error)
    outcome = Outcome.of_error(job, Ending.FAILED_FOR_GOOD if deliberate else Ending.FAILED, error)
    _log(job, "failed", outcome.error, None if deliberate else error)
    return outcome


def _log(job: JobRecord, what: str, why: str, error: BaseException | None = None) -> None:
    with suppress(Exception):  # A project's broken log filter must not cost the outcome.
        logger.log(
            logging.ERROR if job.is_hook else logging.WARNING,
            "%s, attempt %s, %s: %s",
            job.label,
            job.attempts,
            what,
            why,
            exc_info=error,
            extra=log_fields(job),
        )


def _start_traceback_at_the_handler(error: BaseException) -> None:
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__") in (
        __name__,
        calling.__name__,
        middleware.__name__,
    ):
        entry = entry.tb_next
    BaseException.with_traceback(error, entry)


def log_fields(job: JobRecord) -> dict[str, int | None]:
    return {"workflow_id": job.workflow_id, "job_id": job.id, "attempt": job.attempts}


def _timed(outcome: Outcome, started_at: datetime) -> Outcome:
    outcome.started_at, outcome.finished_at = started_at, clock.now()
    return outcome
