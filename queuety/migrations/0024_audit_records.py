from django.db import migrations, models

from queuety.migrations._base import ResumableMigration
from queuety.models.fields import InstantField, MessageField, NameField


def labels() -> list[tuple[str, NameField]]:
    return [
        ("tenant", NameField(db_default="", max_length=150, null=True)),
        ("subject_type", NameField(max_length=255, null=True)),
        ("subject_id", NameField(max_length=255, null=True)),
    ]


class Migration(ResumableMigration):
    dependencies = [
        ("queuety", "0023_sla_indexes"),
    ]

    operations = [
        migrations.CreateModel(
            name="AuditRecord",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("created_at", InstantField()),
                ("message", MessageField()),
                *labels(),
            ],
            options={"default_permissions": ()},
        ),
        migrations.AddIndex(
            model_name="auditrecord",
            index=models.Index(fields=["created_at"], name="queuety_audit_created"),
        ),
        *(migrations.AddField("action", name, field) for name, field in labels()),
    ]
