"""Recording who did something, in the log of the workflow or job that it was done to."""

from queuety import clock
from queuety.db import database
from queuety.db.records import UNSAVED, EventRecord
from queuety.db.tables import EVENTS
from queuety.statuses import Event
from queuety.text import printable


def note_action(what: str, workflow_id: int | None = None, job_id: int | None = None) -> None:
    message = printable(what, 500)
    event = EventRecord(
        UNSAVED, workflow_id, Event.OPERATOR_ACTED, "", job_id, clock.now(), message
    )
    database().insert(EVENTS, [event])
