"""Running totals, so that charts and metrics never count rows, and outlive pruning."""

from django.db import models

from queuety.models.fields import InstantField, MessageField, NameField, SparseIndex, tenant_field
from queuety.text import NAME_LENGTH


class Tally(models.Model):
    id = models.BigIntegerField(primary_key=True, help_text="The digest of what it counts.")
    series = NameField(max_length=16)
    period = InstantField(help_text="Its start.")
    handler = MessageField()
    failed = models.BooleanField()
    bucket = models.SmallIntegerField(help_text="How long the attempts took, on a log scale.")
    tenant = NameField(max_length=NAME_LENGTH, null=True, help_text="Or empty, for everyone.")
    count = models.BigIntegerField()
    seconds = models.FloatField()
    updated_at = InstantField()

    class Meta:
        indexes = (
            models.Index(fields=("series", "period"), name="queuety_tally_series"),
            SparseIndex(fields=("tenant", "series", "period"), name="queuety_tally_tenant"),
        )
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.series} {self.handler}"


class DeadlineResult(models.Model):
    """A deadline that was met or missed. The next check adds it to the totals, and deletes it.

    Adding to the totals at once would make every workflow of one name wait for the same row.
    """

    workflow_id = models.BigIntegerField()
    name = NameField(max_length=NAME_LENGTH)
    created_at = InstantField(help_text="When the workflow was dispatched.")
    deadline_at = InstantField()
    ended_at = InstantField()
    visit = models.BigIntegerField(help_text="The visit at which it ended.")
    completed = models.BooleanField()
    tenant = tenant_field()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.name} #{self.workflow_id}"


class Forecast(models.Model):
    """How long the steps of one workflow took in its latest completed runs."""

    name = NameField(primary_key=True, max_length=NAME_LENGTH)
    runs = models.TextField(help_text="As JSON.")
    horizon = models.FloatField(help_text="Only a run with fewer seconds left can be at risk.")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.name)
