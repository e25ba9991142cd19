"""Inserting workflows."""

from dataclasses import dataclass

from queuety.db.records import WorkflowRecord
from queuety.db.tables import Table


@dataclass(slots=True)
class NewWorkflowRecord(WorkflowRecord):
    """A workflow to insert, with the columns that transitions never read."""

    name: str = ""
    parent_id: int | None = None
    subject_type: str | None = None
    subject_id: str | None = None


NEW_WORKFLOWS = Table[WorkflowRecord]("Workflow", NewWorkflowRecord)
