"""One attempt at a job: calls its handler, and turns whatever happens into an outcome."""

import inspect
import time
from collections.abc import Awaitable, Callable, Coroutine
from datetime import datetime
from functools import partial
from typing import Any

from django.db import Error

from queuety import clock, signals, undocumented
from queuety.conf import settings
from queuety.db import database, workflows
from queuety.db.tables import SLIM_WORKFLOWS
from queuety.engine import notifications
from queuety.engine.definitions import definition_of
from queuety.handlers import paths
from queuety.handlers.arguments import Arguments
from queuety.jobs import blocking, middleware
from queuety.jobs.context import Claim, Stage, running_claim
from queuety.jobs.lifecycle import Ending, Outcome, describe
from queuety.schedules import tick_jobs
from queuety.worker.functions import running
from queuety.worker.running import calling, endings, event_loop, loading, reporting
from queuety.worker.running.atomic import run_atomically
from queuety.worker.running.connections import begin_job
from queuety.worker.running.watching import may_start

Unfinished = Coroutine[Any, Any, Outcome]


def attempt(claim: Claim) -> Outcome | Unfinished:
    """Make one attempt, in a context of its own. For an async handler, await the result."""
    job, options, started_at = claim.job, claim.options, clock.now()
    running_claim.set(claim)
    claim.stage[0] = Stage.LOADING
    begin_job(job.handler)
    try:
        if job.result and not options.problem and blocking.has_kept_outcome(job.result):
            return Outcome.of_kept(job)
        if job.expires_at and job.expires_at <= started_at and not claim.is_probe:
            return Outcome(job, Ending.UNSTARTED)  # It is buried as this is recorded.
        if job.is_function:
            return endings.timed(_run_function(claim), started_at)
        handler, callee, arguments = loading.load(claim)
        if claim.is_probe:
            return _probed(claim, handler, arguments)
        if loading.is_needed(job, options):
            row = loading.prepared(claim, handler, arguments)
            return Outcome(job, Ending.PREPARED, prepared=row)
        if options.atomic:
            call = partial(_call, claim, callee, arguments)
            outcome = run_atomically(claim, call, started_at)
        elif not may_start(claim):
            return Outcome(job, Ending.UNSTARTED)
        else:
            result = _call(claim, callee, arguments)
            if inspect.isawaitable(result):
                if inspect.iscoroutine(result) and paths.is_async(callee):
                    claim.stage[0] = Stage.WAITING
                return _await(claim, result, started_at)
            outcome = endings.returned(claim, result)
    except BaseException as error:
        outcome = endings.raised(claim, error)
    return endings.timed(outcome, started_at)


def _run_function(claim: Claim) -> Outcome:
    claim.stage[0], claim.was_called = Stage.CALLED, True
    try:
        return running.run_job(claim)
    except Error as error:
        if not database().is_transient(error):
            raise
        return reporting.postponed(claim.job, "could not read its history", describe(error))


def _probed(claim: Claim, handler: Callable[..., Any], arguments: Arguments) -> Outcome:
    """Finish the attempt of a blocked job that has loaded, without calling its handler."""
    job = claim.job
    loading.key_functions(job, handler)
    # An atomic step is rolled back if it cannot be recorded, so its definition is checked first.
    if job.workflow_id and claim.options.atomic:
        db = database()
        definition_of(db, workflows.find(db, job.workflow_id, SLIM_WORKFLOWS).definition_digest)
    # Middleware may change the arguments, so they are judged only if a real call has failed.
    if problem := loading.misfit(job, claim.options, handler, arguments):
        blocked = Outcome.of_block(job, problem)
        if blocked.error == job.error_message:  # The cause is the same, and so is its gate.
            return blocked
    return Outcome(job, Ending.PREPARED)


def _call(claim: Claim, handler: Callable[..., Any], arguments: Arguments) -> Any:
    if claim.on_call:
        claim.on_call()
    claim.stage[0], claim.was_called = Stage.CALLED, True
    if undocumented.has_receivers(signals.job_started):
        notifications.send_job_started(claim.job)
    if not settings().middleware or claim.job.handler == tick_jobs.HANDLER:
        return calling.call(claim, handler, *arguments)
    run = middleware.Run(calling.call, claim, handler, *arguments)
    if not paths.is_async(handler):
        return middleware.call(run)
    with event_loop.shared.for_async_to_sync():
        return middleware.call(run)


async def _await(claim: Claim, result: Awaitable[object], started_at: datetime) -> Outcome:
    if inspect.iscoroutine(result) and time.monotonic() >= claim.start_by:
        result.close()  # Another handler has blocked the loop.
        return Outcome(claim.job, Ending.UNSTARTED)
    running_claim.set(claim)
    claim.stage[0] = Stage.CALLED
    try:
        outcome = endings.returned(claim, await middleware.within_timeout(claim, result))
    except BaseException as error:
        outcome = endings.raised(claim, error)
    return endings.timed(outcome, started_at)
