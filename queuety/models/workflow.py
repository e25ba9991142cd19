"""Workflows, and the definitions and keys that they were dispatched with.

Foreign keys to a workflow have no database constraint: checking one would lock the workflow for
every row written. Deleting through the ORM still cascades.
"""

from typing import Any, Self

from django.db import models

from queuety import codec
from queuety.models.fields import (
    FinishedIndex,
    InstantField,
    MessageField,
    NameField,
    SparseIndex,
    TenantIndex,
    actions,
    choices,
    subject_field,
    tenant_field,
)
from queuety.statuses import WARNED, Risk, WorkflowStatus
from queuety.subjects import Subject
from queuety.text import NAME_LENGTH


class WorkflowQuerySet(models.QuerySet["Workflow"]):
    def about(self, subject: models.Model) -> Self:
        """Return the workflows that have this `subject`, including those that inherited it."""
        named = Subject.of(subject)
        return self.filter(subject_type=named.type, subject_id=named.id)

    def at_risk(self) -> Self:
        """Return the unfinished workflows that a check has found to be late, or likely to be."""
        return self.filter(risk__in=WARNED)


def delete_if_step(collector: Any, field: Any, children: Any, using: str) -> None:
    """Delete the children that a deleted workflow ran as steps. Its others are independent."""
    models.CASCADE(collector, field, children.filter(is_step=True), using)
    models.SET_NULL(collector, field, children.filter(is_step=None), using)


class Workflow(models.Model):
    name = NameField(max_length=NAME_LENGTH)
    definition_digest = NameField(max_length=32)
    status = NameField(max_length=24, choices=choices(WorkflowStatus))
    step_index = models.IntegerField()
    visit = models.BigIntegerField(help_text="How many steps it has left behind.")
    step_started_at = InstantField(null=True)
    wake_at = InstantField(null=True)
    deadline_at = InstantField("deadline", null=True)
    parents_deadline_at = InstantField(null=True, help_text="Of the workflows that it is part of.")
    risk = NameField(max_length=8, null=True, choices=choices(Risk))
    expires_while_waiting = models.BooleanField()
    deadline_exceeded = models.BooleanField()
    overdue_at = InstantField(null=True, help_text="The soft deadline, while it can still fire.")
    has_slas = models.BooleanField(null=True)
    sla_due_at = InstantField(null=True, help_text="Of its nearest running SLA, or its parents'.")
    sla_check_at = InstantField(null=True, help_text="When a check must look at its SLAs.")
    unread_signals = models.IntegerField()
    awaited = models.BooleanField(help_text="Whether another workflow waits for its end.")
    parent = models.ForeignKey(
        "self", delete_if_step, "children", null=True, db_constraint=False, db_index=False
    )
    is_step = models.BooleanField(null=True, help_text="True if its parent ran it as a step.")
    tenant = tenant_field()
    subject_type = subject_field()
    subject_id = subject_field()
    created_at = InstantField()
    finished_at = InstantField(null=True)
    error_message = MessageField(null=True)
    memo = models.TextField(null=True, help_text="What the engine remembers between steps.")
    context = models.TextField(null=True, help_text="What middleware carries from the dispatch.")
    state_size = models.IntegerField()
    encoded_state = models.TextField()
    state_changes = models.TextField(
        null=True, help_text="What steps have returned since a large state was last written."
    )

    objects = WorkflowQuerySet.as_manager()

    class Meta:
        indexes = (
            models.Index(
                fields=("status", "expires_while_waiting", "deadline_at"),
                name="queuety_workflow_deadline",
            ),
            models.Index(fields=("status", "id"), name="queuety_workflow_status"),
            models.Index(fields=("name", "id"), name="queuety_workflow_name"),
            FinishedIndex(fields=("status", "finished_at"), name="queuety_workflow_finished"),
            SparseIndex(fields=("overdue_at",), name="queuety_workflow_overdue"),
            SparseIndex(fields=("risk", "name", "deadline_at", "id"), name="queuety_workflow_risk"),
            SparseIndex(fields=("sla_check_at",), name="queuety_workflow_sla"),
            SparseIndex(fields=("parent",), name="queuety_workflow_parent"),
            SparseIndex(fields=("wake_at",), name="queuety_workflow_wake"),
            SparseIndex(fields=("subject_id", "subject_type"), name="queuety_workflow_subject"),
            TenantIndex(fields=("tenant", "id"), name="queuety_workflow_tenant"),
        )
        default_permissions = ("view",)
        permissions = actions(
            "workflow",
            "retry",
            "upgrade",
            "extend",
            "pause",
            "resume",
            "cancel",
            "signal",
            "approve",
            "reject",
            "rewind",
            "fork",
        )

    def __str__(self) -> str:
        return f"{self.name} #{self.pk}"

    @property
    def whole_state(self) -> str:
        return codec.with_changes(self.encoded_state, self.state_changes)

    @property
    def state(self) -> codec.State:
        """The public state."""
        return codec.public(codec.decode(self.whole_state))


class Overview(Workflow):
    """Only gives the admin's overview its place on the front page."""

    class Meta:
        proxy = True
        verbose_name_plural = "overview"
        default_permissions = ()


class Deadlines(Workflow):
    """Only gives the admin's report on deadlines its place on the front page."""

    class Meta:
        proxy = True
        verbose_name_plural = "deadlines"
        default_permissions = ()


class Definition(models.Model):
    """The steps and hooks that workflows were dispatched with, found by the digest of `content`.

    The digest is not unique. Racing dispatchers may each store a copy, which is harmless, whereas
    a unique key would make each wait for the other's transaction.
    """

    digest = NameField(max_length=32)
    content = models.TextField()

    class Meta:
        indexes = (models.Index(fields=("digest",), name="queuety_definition_digest"),)
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.digest)


class IdempotencyKey(models.Model):
    """A key has a table of its own so that a repeated dispatch locks it, and not the workflow."""

    digest = NameField(primary_key=True, max_length=64)
    workflow = models.ForeignKey(Workflow, models.CASCADE, db_constraint=False, related_name="keys")
    text = MessageField()
    kind = NameField(max_length=8, null=True, help_text="Null for a dispatch's idempotency key.")
    sent_at = InstantField(null=True, help_text="When the signal with this key was sent.")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.text)
