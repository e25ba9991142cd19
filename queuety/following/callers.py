"""What the caller's thread and connections mean for a wait. Nothing here opens a connection."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from django.db import Error, connections

from queuety import undocumented
from queuety.db import Database
from queuety.exceptions import InvalidContext
from queuety.jobs.context import running_claim
from queuety.statuses import Role

#: A simulator sets this while it is entered. It does the work that a caller waits for, since no
#: worker will, until a condition holds or a timeout has passed.
simulate: Callable[[Callable[[], bool], timedelta], None] | None = None


def has_transaction(db: Database) -> bool:
    return db.connection.connection is not None and db.in_transaction


def must_read_itself(db: Database) -> bool:
    """Return whether the watcher's connection could miss something that the caller can see."""
    return bool(simulate) or db.is_private or has_transaction(db)


def refuse_transaction(db: Database) -> None:
    if has_transaction(db) and db.in_callers_transaction:
        raise InvalidContext(
            "queuety cannot wait inside a transaction, because workers would not see its writes, "
            "and could be blocked by its locks. Commit first. With ATOMIC_REQUESTS, decorate the "
            "view with transaction.non_atomic_requests."
        )


def refuse_own_workflow(workflow_id: int) -> None:
    claim = running_claim.get(None)
    if claim and claim.job.role is Role.STEP and claim.job.workflow_id == workflow_id:
        raise InvalidContext("A step cannot wait for its own workflow, which waits for the step.")


def refuse_own_job(job_id: int) -> None:
    if (claim := running_claim.get(None)) and not claim.job.is_function and claim.job.id == job_id:
        raise InvalidContext("A handler cannot wait for its own job.")


def close_connections_of_request() -> None:
    """Close the idle connections of an ASGI request. Django opens them again if they are used.

    Each request has a thread with connections of its own, and has usually opened one to load its
    user. Django would keep that open until the response has ended.
    """
    if not undocumented.is_in_asgi_request():
        return
    for connection in connections.all(initialized_only=True):
        is_in_use = connection.in_atomic_block or not connection.autocommit
        # An iterator may still be reading through a named cursor, or through any on SQLite.
        if not (
            is_in_use
            or undocumented.has_had_named_cursor(connection)
            or connection.vendor == "sqlite"
        ):
            with suppress(Error):
                connection.close()
