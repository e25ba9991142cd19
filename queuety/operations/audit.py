"""Recording in the log who did something."""

from collections.abc import Iterable

from queuety import clock
from queuety.db import database
from queuety.jobs.lifecycle import MESSAGE_LENGTH
from queuety.jobs.tenants import Labels
from queuety.statuses import Event
from queuety.text import printable


def note_action(
    what: str, targets: Iterable[tuple[int | None, int | None]], answered: int | None = None
) -> None:
    """Log an action for each pair of a workflow's id and a job's id.

    Only the note of an approval or a rejection has a visit, which is the one that it answered.
    """
    events = database().rows("LogEvent")
    note = {
        "event": Event.OPERATOR_ACTED,
        "created_at": clock.now(),
        "message": printable(what, MESSAGE_LENGTH),
        "visit": answered,
    }
    events.bulk_create(events.model(workflow_id=w, job_id=j, **note) for w, j in targets)


def note_on_installation(what: str, row: object) -> None:
    """Log an action on a queue, a schedule or a worker."""
    message, now = printable(what, MESSAGE_LENGTH), clock.now()
    database().rows("AuditRecord").create(message=message, created_at=now, **labels_of(row))


def labels_of(row: object) -> dict[str, object]:
    """Return the columns by which an erasure finds a record about a row."""
    return Labels.of(row)._asdict() if hasattr(row, "tenant") else {}
