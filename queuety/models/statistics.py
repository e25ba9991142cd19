"""Running totals, so that charts and metrics never count rows, and outlive pruning."""

from django.db import models

from queuety.models.fields import InstantField, MessageField, NameField


class Tally(models.Model):
    id = models.BigIntegerField(primary_key=True, help_text="The digest of what it counts.")
    series = NameField(max_length=16)
    period = InstantField(help_text="Its start.")
    handler = MessageField()
    failed = models.BooleanField()
    bucket = models.SmallIntegerField(help_text="How long the attempts took, on a log scale.")
    count = models.BigIntegerField()
    seconds = models.FloatField()
    updated_at = InstantField()

    class Meta:
        indexes = (models.Index(fields=("series", "period"), name="queuety_tally_series"),)
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.series} {self.handler}"
