"""Concurrency and rate limits. Both are a number of slots, and differ in when a slot is freed."""

from typing import Any

from django.db import models

from queuety import clock
from queuety.models.fields import InstantField, SparseIndex
from queuety.models.job import Job


class Limit(models.Model):
    """The count of a limit's slots in use. Admitting jobs locks it, and it is deleted at 0."""

    id = models.BigIntegerField(primary_key=True, help_text="The digest of its key.")
    used = models.BigIntegerField()
    last_served = models.TextField(
        null=True, help_text="The tenant that had the last turn at each priority, as JSON."
    )

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.used} in use"


def free_idle_slots(collector: Any, field: Any, slots: Any, using: str) -> None:
    """Deleting a job frees its slots, but not before a handler that is running has returned."""
    idle = slots.filter(worker_id=None, free_at=None)
    collector.add_field_update(field.model._meta.get_field("free_at"), clock.now(), idle)


class Slot(models.Model):
    """One attempt's share of a limit. At `free_at` a worker deletes it, and admits the next job.

    A slot with no job takes no share, and only makes a worker look at the limit. Dispatchers write
    such slots, and so need no lock on the limit.
    """

    gate = models.BigIntegerField()
    capacity = models.BigIntegerField()
    job = models.ForeignKey(
        Job, free_idle_slots, "+", null=True, db_constraint=False, db_index=False
    )
    worker_id = models.BigIntegerField(null=True, help_text="The process that runs the attempt.")
    free_at = InstantField(null=True)

    class Meta:
        indexes = (
            SparseIndex(fields=("free_at",), name="queuety_slot_free"),
            models.Index(fields=("job",), name="queuety_slot_job"),
        )
        default_permissions = ()

    def __str__(self) -> str:
        return f"Slot of job {self.job_id}"
