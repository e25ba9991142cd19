"""Dispatching a tick from a job, because the dispatch needs the project's code.

That code may be slow, or may exit. In a job it has a process and a timeout, and it holds no lock.
If the code is missing, the job is blocked until a worker has it.
"""

from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING

from queuety import clock, conf
from queuety.db import Database, database
from queuety.db.tables import JOBS
from queuety.engine import dispatch
from queuety.engine import schedules as stored
from queuety.engine.atomic import Unwanted, complete_in_transaction
from queuety.exceptions import InvalidContext
from queuety.handlers import arguments
from queuety.jobs import lifecycle, middleware
from queuety.jobs.context import current, running_claim, with_tick
from queuety.jobs.lifecycle import Ending, Outcome
from queuety.jobs.options import AS_FUNCTION, write_options
from queuety.jobs.tenants import Labels
from queuety.schedules import progress, runs
from queuety.statuses import HOOK_QUEUE
from queuety.workflows import hooks

if TYPE_CHECKING:
    from queuety.models import Schedule

HANDLER = f"{__name__}.dispatch_tick"
TIMEOUT = 60
#: After every hook, and before the jobs that send signals.
PRIORITY = -99

_OPTIONS = write_options({"timeout": TIMEOUT, "retries_errors": True} | AS_FUNCTION)


def queue(row: "Schedule", tick: datetime) -> None:
    given = arguments.write([row.key], {}, "the schedule's name")
    job = lifecycle.new_job(HANDLER, _OPTIONS, HOOK_QUEUE, PRIORITY, clock.now(), given)
    job.context = with_tick(row.context, tick)
    Labels.of(row).give_to(job)
    hooks.put_in_lane(job)
    row.last_job_id, row.last_workflow_id = dispatch.dispatch_jobs([job])[0], None


def is_under_way(db: Database, row: "Schedule") -> bool:
    """Return whether the job of a schedule's last tick has yet to dispatch it."""
    found = db.get(JOBS, [row.last_job_id]) if row.last_job_id else []
    return any(job.handler == HANDLER and not job.finished_at for job in found)


def dispatch_tick(key: str) -> None:
    """Dispatch a tick, and complete this job in the same transaction so that it happens once."""
    db = database()
    if not (found := db.rows("Schedule").filter(key=key).first()):
        return  # The schedule has been deleted since its tick.
    write = _prepare(found, current().scheduled_for or clock.now())
    success = Outcome(running_claim.get().job, Ending.SUCCEEDED, output="null")

    def dispatch_and_complete(row: "Schedule") -> None:
        write(row)
        if row.buffered:  # The next tick has been waiting for this job, and not for its run.
            progress.look_at(row, clock.now())
        complete_in_transaction(db, success)

    with suppress(Unwanted):
        stored.change(db, key, dispatch_and_complete)


def _prepare(row: "Schedule", tick: datetime) -> runs.Write:
    """Prepare a run. Key functions run inside the middleware, which may have to set a schema."""
    target, prepared = runs.target_of(row), []

    def prepare(*call: object) -> None:
        prepared.append(runs.prepare(row, target, tick))

    if row.context and conf.settings().middleware:
        middleware.call(
            middleware.Run(prepare, running_claim.get(), prepare, (), {}, is_for_key=True)
        )
    else:
        prepare()
    if not prepared:
        raise InvalidContext(
            "Middleware did not return call_next(run) when run.is_for_key was set."
        )
    return prepared[0]
