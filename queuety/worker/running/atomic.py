"""Running an atomic handler in the transaction that records its result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from django.db import Error, transaction

from queuety import undocumented
from queuety.db import Database, database, jobs
from queuety.db.records import JobRecord
from queuety.engine.atomic import Unwanted, complete_step
from queuety.engine.complete import why_unreadable
from queuety.exceptions import InvalidState, Mismatch
from queuety.jobs import artifacts
from queuety.jobs.context import Claim
from queuety.jobs.lifecycle import Ending, Outcome, describe
from queuety.worker.running import endings, reporting
from queuety.worker.running.connections import failed_if_left_open
from queuety.worker.running.watching import may_start

UNWANTED = (
    "Its writes were rolled back, because its workflow had ended. "
    "To end its own workflow, an atomic step raises queuety.Fail"
)

#: How many lock conflicts or lost connections an atomic step may have before one uses an attempt.
MAX_CONFLICTS = 10
#: The branches and items of one step write the same rows, so they lose to each other routinely.
MAX_CONFLICTS_OF_BRANCH = 200


class _Undo(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def run_atomically(claim: Claim, call: Callable[[], object], started_at: datetime) -> Outcome:
    """Run a handler in the transaction that records its result.

    If the commit succeeds but raises, the job no longer has this token, so the error is ignored.
    """
    db, job, called = database(), claim.job, False
    try:
        with _transaction(db, claim) as is_outermost:
            depth = len(undocumented.atomic_blocks(db.connection))
            db.reserve_writing()
            if not may_start(claim):
                return Outcome(job, Ending.UNSTARTED)
            called = True
            try:
                outcome = endings.timed(endings.returned(claim, call()), started_at)
            except BaseException as error:
                if isinstance(error, Error) and db.is_disconnected:
                    raise
                outcome = endings.raised(claim, error)
            # With a block left open, leaving this one would commit nothing.
            failed_if_left_open(outcome, len(undocumented.atomic_blocks(db.connection)) > depth)
            if outcome.ending is not Ending.SUCCEEDED:
                raise _Undo(outcome)
            outcome.state = claim.workflow_state
            unit = complete_step(db, claim, outcome, may_commit=is_outermost)
    except _Undo as undone:
        return undone.outcome
    except Unwanted:
        return Outcome(job, Ending.FAILED, UNWANTED)
    except InvalidState as refusal:
        return endings.refused(claim, refusal)
    except Exception as error:
        if db.is_contention(error) and not called:
            return Outcome(job, Ending.UNSTARTED)
        is_missing_table = db.is_missing_table(error)
        is_undone = isinstance(error, Error) and db.is_transient(error) and not is_missing_table
        is_undone &= not db.connection.closed_in_transaction  # That is the handler's own fault.
        if called and is_undone and _is_within_conflict_limit(db, job):
            return Outcome(job, Ending.INTERRUPTED, describe(error))
        if not called and db.is_transient(error):
            return reporting.postponed(job, "could not start", describe(error))
        if is_missing_table or isinstance(error, MemoryError):
            return Outcome(job, Ending.INTERRUPTED, describe(error), delay=timedelta(seconds=1))
        if not isinstance(error, Error) and (isinstance(error, Mismatch) or not db.in_transaction):
            return Outcome.of_block(job, why_unreadable(error), error)
        raise
    unit.publish()
    unit.contexts.clear()  # As in `transact`, this spares the garbage collector a cycle.
    outcome.recorded = True
    return outcome


def _is_within_conflict_limit(db: Database, job: JobRecord) -> bool:
    """Return whether a job that lost to a transaction or an outage may rerun on this attempt."""
    most = MAX_CONFLICTS if job.item is None else MAX_CONFLICTS_OF_BRANCH
    count = db.through_outages(lambda is_repeat: jobs.count_interruptions(db, job.id))
    return count < most * job.attempts


@contextmanager
def _transaction(db: Database, claim: Claim) -> Iterator[bool]:
    """Open the step's transaction, and yield whether it is the outermost.

    An `on_commit` callback that raises does not fail the step.
    """
    committed, is_outermost = [], not db.in_transaction
    try:
        with transaction.atomic(db.alias):
            if is_outermost:
                transaction.on_commit(lambda: committed.append(True), db.alias)
            try:
                yield is_outermost
            except Exception:
                artifacts.discard(claim.files)
                raise
    except Exception as error:
        if not committed:
            raise
        what = "has committed, but an on_commit callback failed"
        reporting.warn(claim.job, what, describe(error), error)
