"""Adds the tables of published events and their waits, and says what each key of a run is for."""

import django.db.models.deletion
from django.db import migrations, models

import queuety.models.fields
from queuety.migrations._base import ResumableMigration


class Migration(ResumableMigration):
    dependencies = [
        ("queuety", "0020_subject_indexes"),
    ]

    operations = [
        migrations.AddField(
            model_name="idempotencykey",
            name="kind",
            field=queuety.models.fields.NameField(
                help_text="Null for a dispatch's idempotency key.", max_length=8, null=True
            ),
        ),
        migrations.AddField(
            model_name="idempotencykey",
            name="sent_at",
            field=queuety.models.fields.InstantField(
                help_text="When the signal with this key was sent.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="logevent",
            name="event",
            field=queuety.models.fields.NameField(
                choices=[
                    ("workflow_started", "Workflow started"),
                    ("workflow_completed", "Workflow completed"),
                    ("workflow_failed", "Workflow failed"),
                    ("workflow_paused", "Workflow paused"),
                    ("workflow_resumed", "Workflow resumed"),
                    ("workflow_retried", "Workflow retried"),
                    ("workflow_cancelled", "Workflow cancelled"),
                    ("workflow_deadline_exceeded", "Workflow deadline exceeded"),
                    ("workflow_deadline_extended", "Workflow deadline extended"),
                    ("workflow_overdue", "Workflow overdue"),
                    ("workflow_at_risk", "Workflow at risk"),
                    ("workflow_rewound", "Workflow rewound"),
                    ("workflow_upgraded", "Workflow upgraded"),
                    ("workflow_forked", "Workflow forked"),
                    ("workflow_replayed", "Workflow replayed"),
                    ("workflow_continued", "Workflow continued"),
                    ("signal_received", "Signal received"),
                    ("signals_unread", "Signals unread"),
                    ("event_dropped", "Event dropped"),
                    ("attempt_failed", "Attempt failed"),
                    ("attempt_interrupted", "Attempt interrupted"),
                    ("hook_failed", "Hook failed"),
                    ("compensation_failed", "Compensation failed"),
                    ("compensation_retried", "Compensation retried"),
                    ("job_blocked", "Job blocked"),
                    ("job_buried", "Job buried"),
                    ("job_retried", "Job retried"),
                    ("job_cancelled", "Job cancelled"),
                    ("operator_acted", "Operator acted"),
                ],
                max_length=32,
            ),
        ),
        migrations.CreateModel(
            name="PublishedEvent",
            fields=[
                (
                    "digest",
                    queuety.models.fields.NameField(
                        max_length=64, primary_key=True, serialize=False
                    ),
                ),
                ("text", queuety.models.fields.MessageField(help_text="The key.")),
                (
                    "tenant",
                    queuety.models.fields.NameField(db_default="", max_length=150, null=True),
                ),
                ("subject_type", queuety.models.fields.NameField(max_length=255, null=True)),
                ("subject_id", queuety.models.fields.NameField(max_length=255, null=True)),
                ("published_at", queuety.models.fields.InstantField()),
                ("encoded_data", models.TextField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["published_at"], name="queuety_published_at"),
                    queuety.models.fields.SparseIndex(
                        fields=["subject_id", "subject_type"], name="queuety_published_subject"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="EventWait",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", queuety.models.fields.NameField(max_length=64)),
                (
                    "is_told",
                    models.BooleanField(
                        help_text="Whether a worker has passed the event on to it."
                    ),
                ),
                (
                    "due",
                    models.BooleanField(
                        help_text="Whether a worker has yet to look at it.", null=True
                    ),
                ),
                (
                    "workflow",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="queuety.workflow",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["workflow"], name="queuety_eventwait_workflow"),
                    models.Index(fields=["digest", "is_told"], name="queuety_eventwait_digest"),
                    queuety.models.fields.SparseIndex(fields=["due"], name="queuety_eventwait_due"),
                ],
            },
        ),
    ]
