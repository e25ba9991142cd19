"""What ends a workflow's wait."""

from typing import Any

from django.db import models

from queuety.models.fields import (
    InstantField,
    MessageField,
    NameField,
    SparseIndex,
    TenantIndex,
    subject_field,
    tenant_field,
)
from queuety.models.workflow import Workflow
from queuety.text import NAME_LENGTH


class Signal(models.Model):
    """A signal that no wait has consumed yet."""

    workflow = models.ForeignKey(
        Workflow, models.CASCADE, db_constraint=False, db_index=False, related_name="signals"
    )
    name = NameField(max_length=NAME_LENGTH)
    encoded_data = models.TextField()
    sent_at = InstantField(null=True)

    class Meta:
        indexes = (models.Index(fields=("workflow", "name", "id"), name="queuety_signal_workflow"),)
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.name)


def tell_waiter(collector: Any, field: Any, waits: Any, using: str) -> None:
    """Make a wait due when its target is deleted."""
    collector.add_field_update(field.model._meta.get_field("due"), True, waits)


class Wait(models.Model):
    """`workflow` waits for `target`. While the row is `due`, a worker has to look at both."""

    workflow = models.ForeignKey(
        Workflow, models.CASCADE, db_constraint=False, db_index=False, related_name="waits"
    )
    target = models.ForeignKey(
        Workflow, tell_waiter, db_constraint=False, db_index=False, related_name="waiters"
    )
    visit = models.BigIntegerField()
    owns = models.BooleanField(help_text="Whether the target is the workflow's own child.")
    due = models.BooleanField(null=True)

    class Meta:
        indexes = (
            models.Index(fields=("workflow",), name="queuety_wait_workflow"),
            models.Index(fields=("target",), name="queuety_wait_target"),
            SparseIndex(fields=("due",), name="queuety_wait_due"),
        )
        default_permissions = ()

    def __str__(self) -> str:
        return f"#{self.workflow_id} waits for #{self.target_id}"


class PublishedEvent(models.Model):
    """What `publish` has stored under a key. Workers never update it."""

    digest = NameField(primary_key=True, max_length=64)
    text = MessageField(help_text="The key.")
    tenant = tenant_field()
    subject_type = subject_field()
    subject_id = subject_field()
    published_at = InstantField()
    encoded_data = models.TextField()

    class Meta:
        indexes = (
            models.Index(fields=("published_at",), name="queuety_published_at"),
            SparseIndex(fields=("subject_id", "subject_type"), name="queuety_published_subject"),
            TenantIndex(fields=("tenant",), name="queuety_published_tenant"),
        )
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.text)


class EventWait(models.Model):
    """`workflow` waits for the event with this digest. With no workflow, it announces the event."""

    workflow = models.ForeignKey(
        Workflow, models.CASCADE, "+", null=True, db_constraint=False, db_index=False
    )
    digest = NameField(max_length=64)
    is_told = models.BooleanField(help_text="Whether a worker has passed the event on to it.")
    due = models.BooleanField(null=True, help_text="Whether a worker has yet to look at it.")

    class Meta:
        indexes = (
            models.Index(fields=("workflow",), name="queuety_eventwait_workflow"),
            models.Index(fields=("digest", "is_told"), name="queuety_eventwait_digest"),
            SparseIndex(fields=("due",), name="queuety_eventwait_due"),
        )
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.digest)
