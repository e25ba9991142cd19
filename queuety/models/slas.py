"""The clocks of SLAs, and their results on the way to the totals."""

from django.db import models

from queuety.models.fields import InstantField, NameField, SparseIndex, choices
from queuety.models.workflow import Workflow
from queuety.statuses import SlaStatus
from queuety.text import NAME_LENGTH


class SlaClock(models.Model):
    """One measurement of an SLA. It changes only while its workflow is locked."""

    workflow = models.ForeignKey(
        Workflow, models.CASCADE, db_constraint=False, db_index=False, related_name="clocks"
    )
    name = NameField(max_length=NAME_LENGTH)
    tenant = NameField(max_length=NAME_LENGTH)
    spec = models.TextField(help_text="Its goal, calendar and hooks.")
    status = NameField(max_length=16, choices=choices(SlaStatus))
    open_status = NameField(max_length=16, null=True, help_text="Its status, until it has ended.")
    is_latest = models.BooleanField(help_text="Among its workflow's clocks of this name.")
    started_at = InstantField()
    ended_at = InstantField(null=True)
    counting_since = InstantField(null=True, help_text="It is empty while the clock stands still.")
    used_microseconds = models.BigIntegerField(help_text="Before `counting_since`.")
    due_at = InstantField(null=True)
    warn_at = InstantField(null=True)
    is_warned = models.BooleanField()
    pauses = models.TextField(help_text="When each began and ended.")
    visit = models.BigIntegerField(null=True, help_text="On which a step or function started it.")
    paused_on_visit = models.BigIntegerField(null=True)
    started_by = NameField(max_length=80, null=True, help_text="The attempt of a handler.")

    class Meta:
        indexes = (
            models.Index(fields=("workflow", "is_latest"), name="queuety_clock_workflow"),
            SparseIndex(fields=("open_status", "due_at"), name="queuety_clock_due"),
            SparseIndex(fields=("open_status", "tenant", "due_at"), name="queuety_clock_tenant"),
        )
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.name} #{self.workflow_id}"


class SlaResult(models.Model):
    """A miss, or the end of a clock. The next check adds it to the totals, and deletes it."""

    workflow_id = models.BigIntegerField()
    name = NameField(max_length=NAME_LENGTH)
    tenant = NameField(max_length=NAME_LENGTH)
    happened_at = InstantField()
    is_missed = models.BooleanField()
    used_microseconds = models.BigIntegerField(null=True, help_text="It is empty for a miss.")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.name} #{self.workflow_id}"
