"""What has happened to a workflow or a job."""

from django.db import models

from queuety import codec
from queuety.models.fields import InstantField, MessageField, NameField, SparseIndex, choices
from queuety.models.job import Job
from queuety.models.workflow import Workflow
from queuety.statuses import Event, StepStatus
from queuety.text import NAME_LENGTH


class Step(models.Model):
    """One visit to a step, written when it ends. The visit under way is on the workflow's row."""

    workflow = models.ForeignKey(
        Workflow, models.CASCADE, db_constraint=False, db_index=False, related_name="steps"
    )
    visit = models.BigIntegerField()
    step_index = models.IntegerField()
    name = NameField(max_length=NAME_LENGTH)
    status = NameField(max_length=16, choices=choices(StepStatus))
    started_at = InstantField()
    finished_at = InstantField()
    encoded_output = models.TextField()
    undo_state = models.TextField(null=True, help_text="The state for its compensation, if any.")

    class Meta:
        ordering = ("id",)
        indexes = (models.Index(fields=("workflow", "visit"), name="queuety_step_workflow"),)
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.name)

    @property
    def output(self) -> codec.State:
        """The public keys of what the step returned."""
        is_mark = self.status == StepStatus.REWOUND
        return {} if is_mark else codec.public(codec.decode(self.encoded_output))


class LogEvent(models.Model):
    workflow = models.ForeignKey(
        Workflow, models.CASCADE, "events", null=True, db_constraint=False, db_index=False
    )
    event = NameField(max_length=32, choices=choices(Event))
    step_name = NameField(max_length=NAME_LENGTH)
    job = models.ForeignKey(
        Job, models.CASCADE, "events", null=True, db_constraint=False, db_index=False
    )
    visit = models.BigIntegerField(null=True)
    started_at = InstantField(null=True, help_text="When the attempt that it ends began.")
    created_at = InstantField()
    message = MessageField()
    traceback = MessageField()
    error_type = MessageField(null=True, help_text="The dotted path of an exception's class.")
    encoded_state = models.TextField(null=True, help_text="The state that it started with.")

    class Meta:
        ordering = ("id",)
        indexes = (
            SparseIndex(fields=("workflow", "id"), name="queuety_event_workflow"),
            SparseIndex(fields=("job",), name="queuety_event_job"),
        )
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.event)
