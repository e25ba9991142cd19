"""Schedules, and how far each has got."""

from django.db import models

from queuety.models.fields import (
    InstantField,
    MessageField,
    NameField,
    SparseIndex,
    TenantIndex,
    actions,
    subject_field,
    tenant_field,
)
from queuety.text import NAME_LENGTH, TENANT_SEPARATOR


class Schedule(models.Model):
    """A schedule that was set at run time, or the progress of one that the code declares.

    A declared schedule has no `timetable` or `target` here, so that during a deploy the old code
    and the new code can share its row.
    """

    key = NameField(
        primary_key=True,
        max_length=2 * NAME_LENGTH + 1,
        db_column="name",
        help_text="Its name, followed by a tab and its tenant if it has one.",
    )
    tenant = tenant_field()
    subject_type = subject_field()
    subject_id = subject_field()
    paused = models.BooleanField()
    rules = models.TextField(help_text="When each of its recent timings was first seen.")
    done_until = InstantField(help_text="No tick up to this time is owed.")
    next_at = InstantField(null=True, help_text="When a worker next has to look at it.")
    buffered = models.BooleanField(null=True, help_text="A tick waits for the last run to end.")
    problem = MessageField(null=True, help_text="Why its last tick could not be handled.")
    last_run_at = InstantField(null=True)
    last_job_id = models.BigIntegerField(null=True)
    last_workflow_id = models.BigIntegerField(null=True)
    timetable = models.TextField(null=True, help_text="When it ticks, as JSON.")
    runs = MessageField(null=True, help_text="The path of its job, or the name of its workflow.")
    target = models.TextField(null=True, help_text="How to find its job or workflow.")
    payload = models.TextField(null=True, help_text="Its job's arguments, or its workflow's state.")
    context = models.TextField(null=True, help_text="What middleware carries to each run.")

    class Meta:
        indexes = (
            SparseIndex(fields=("next_at",), name="queuety_schedule_next"),
            SparseIndex(fields=("buffered",), name="queuety_schedule_buffered"),
            SparseIndex(fields=("subject_id", "subject_type"), name="queuety_schedule_subject"),
            TenantIndex(fields=("tenant",), name="queuety_schedule_tenant"),
        )
        default_permissions = ("view",)
        permissions = actions("schedule", "run", "pause", "resume", "delete")

    def __str__(self) -> str:
        return f"{self.name} ({self.tenant})" if self.tenant else self.name

    @property
    def name(self) -> str:
        return str(self.key).partition(TENANT_SEPARATOR)[0]

    @property
    def is_stored(self) -> bool:
        """Whether it was set at run time, so that its row says what it runs and when."""
        return self.target is not None

    @property
    def label(self) -> str:
        """The words by which logs and errors name it."""
        return repr(self.name) + (f" of the tenant {self.tenant!r}" if self.tenant else "")
