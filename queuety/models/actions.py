"""What operators have done in the admin."""

from django.db import models

from queuety.models.fields import InstantField, MessageField, NameField, subject_field, tenant_field


class Action(models.Model):
    """A form has been applied to a row. If it is posted again, this row makes that harmless."""

    digest = NameField(primary_key=True, max_length=64, help_text="Of the form and the row.")
    created_at = InstantField()
    result = models.TextField(null=True, help_text="As JSON. Null until the action is done.")
    # The result may quote the row, so it is erased with that row.
    tenant = tenant_field()
    subject_type = subject_field()
    subject_id = subject_field()

    class Meta:
        indexes = (models.Index(fields=("created_at",), name="queuety_action_created"),)
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.digest)


class AuditRecord(models.Model):
    """What an operator did to a queue, a schedule or a worker. Runs and jobs have `LogEvent`."""

    created_at = InstantField()
    message = MessageField()
    tenant = tenant_field()
    subject_type = subject_field()
    subject_id = subject_field()

    class Meta:
        indexes = (models.Index(fields=("created_at",), name="queuety_audit_created"),)
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.message)
