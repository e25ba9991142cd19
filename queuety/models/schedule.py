"""How far each schedule has got. What it runs, and when, is in the code."""

from django.db import models

from queuety.models.fields import InstantField, NameField, actions
from queuety.text import NAME_LENGTH


class Schedule(models.Model):
    name = NameField(primary_key=True, max_length=NAME_LENGTH)
    paused = models.BooleanField()
    rules = models.TextField(help_text="When each of its recent timings was first seen.")
    done_until = InstantField(help_text="No tick up to this time is owed.")
    last_run_at = InstantField(null=True)
    last_job_id = models.BigIntegerField(null=True)
    last_workflow_id = models.BigIntegerField(null=True)

    class Meta:
        default_permissions = ("view",)
        permissions = actions("schedule", "run", "pause", "resume")

    def __str__(self) -> str:
        return str(self.name)
