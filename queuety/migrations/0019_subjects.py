"""Gives jobs and schedules a subject, and notes which children were run as steps."""

from django.db import migrations, models

from queuety.migrations._base import ResumableMigration
from queuety.models.fields import NameField
from queuety.models.workflow import delete_if_step


class Migration(ResumableMigration):
    dependencies = [
        ("queuety", "0018_signal_times"),
    ]

    operations = [
        *(
            migrations.AddField(model, name, NameField(max_length=255, null=True))
            for model in ("schedule", "job")
            for name in ("subject_type", "subject_id")
        ),
        migrations.AddField(
            model_name="workflow",
            name="is_step",
            field=models.BooleanField(help_text="True if its parent ran it as a step.", null=True),
        ),
        migrations.AlterField(
            model_name="workflow",
            name="parent",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=delete_if_step,
                related_name="children",
                to="queuety.workflow",
            ),
        ),
    ]
