"""Recording in the log who did something."""

from collections.abc import Iterable

from queuety import clock
from queuety.db import database
from queuety.jobs.lifecycle import MESSAGE_LENGTH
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
