"""Adds the clocks of SLAs, and gives the totals of deadlines a tenant."""

import django.db.models.deletion
from django.db import migrations, models

import queuety.models.fields
from queuety.migrations._base import ResumableMigration


class Migration(ResumableMigration):
    dependencies = [
        ("queuety", "0021_events"),
    ]

    operations = [
        migrations.CreateModel(
            name="SlaClock",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", queuety.models.fields.NameField(max_length=150)),
                ("tenant", queuety.models.fields.NameField(max_length=150)),
                ("spec", models.TextField(help_text="Its goal, calendar and hooks.")),
                (
                    "status",
                    queuety.models.fields.NameField(
                        choices=[
                            ("running", "Running"),
                            ("paused", "Paused"),
                            ("met", "Met"),
                            ("missed", "Missed"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=16,
                    ),
                ),
                (
                    "open_status",
                    queuety.models.fields.NameField(
                        help_text="Its status, until it has ended.", max_length=16, null=True
                    ),
                ),
                (
                    "is_latest",
                    models.BooleanField(help_text="Among its workflow's clocks of this name."),
                ),
                ("started_at", queuety.models.fields.InstantField()),
                ("ended_at", queuety.models.fields.InstantField(null=True)),
                (
                    "counting_since",
                    queuety.models.fields.InstantField(
                        help_text="It is empty while the clock stands still.", null=True
                    ),
                ),
                ("used_microseconds", models.BigIntegerField(help_text="Before `counting_since`.")),
                ("due_at", queuety.models.fields.InstantField(null=True)),
                ("warn_at", queuety.models.fields.InstantField(null=True)),
                ("is_warned", models.BooleanField()),
                ("pauses", models.TextField(help_text="When each began and ended.")),
                (
                    "visit",
                    models.BigIntegerField(
                        help_text="On which a step or function started it.", null=True
                    ),
                ),
                ("paused_on_visit", models.BigIntegerField(null=True)),
                (
                    "started_by",
                    queuety.models.fields.NameField(
                        help_text="The attempt of a handler.", max_length=80, null=True
                    ),
                ),
                (
                    "workflow",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="clocks",
                        to="queuety.workflow",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="SlaResult",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("workflow_id", models.BigIntegerField()),
                ("name", queuety.models.fields.NameField(max_length=150)),
                ("tenant", queuety.models.fields.NameField(max_length=150)),
                ("happened_at", queuety.models.fields.InstantField()),
                ("is_missed", models.BooleanField()),
                (
                    "used_microseconds",
                    models.BigIntegerField(help_text="It is empty for a miss.", null=True),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="deadlineresult",
            name="tenant",
            field=queuety.models.fields.NameField(db_default="", max_length=150, null=True),
        ),
        migrations.AddField(
            model_name="tally",
            name="tenant",
            field=queuety.models.fields.NameField(
                help_text="Or empty, for everyone.", max_length=150, null=True
            ),
        ),
        migrations.AddField(
            model_name="workflow",
            name="has_slas",
            field=models.BooleanField(null=True),
        ),
        migrations.AddField(
            model_name="workflow",
            name="sla_check_at",
            field=queuety.models.fields.InstantField(
                help_text="When a check must look at its SLAs.", null=True
            ),
        ),
        migrations.AddField(
            model_name="workflow",
            name="sla_due_at",
            field=queuety.models.fields.InstantField(
                help_text="Of its nearest running SLA, or its parents'.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="role",
            field=queuety.models.fields.NameField(
                choices=[
                    ("job", "Job"),
                    ("step", "Step"),
                    ("compensation", "Compensation"),
                    ("on_deadline", "On deadline"),
                    ("on_overdue", "On overdue"),
                    ("on_at_risk", "On at risk"),
                    ("on_sla_warning", "On sla warning"),
                    ("on_sla_missed", "On sla missed"),
                    ("look_ahead", "Look ahead"),
                    ("on_failure", "On failure"),
                    ("on_cancel", "On cancel"),
                    ("always", "Always"),
                ],
                max_length=16,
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
                    ("workflow_deadline_set", "Workflow deadline set"),
                    ("workflow_overdue", "Workflow overdue"),
                    ("workflow_at_risk", "Workflow at risk"),
                    ("workflow_rewound", "Workflow rewound"),
                    ("workflow_upgraded", "Workflow upgraded"),
                    ("workflow_forked", "Workflow forked"),
                    ("workflow_replayed", "Workflow replayed"),
                    ("workflow_continued", "Workflow continued"),
                    ("sla_warning", "Sla warning"),
                    ("sla_missed", "Sla missed"),
                    ("sla_changed", "Sla changed"),
                    ("sla_call_dropped", "Sla call dropped"),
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
        migrations.AddIndex(
            model_name="slaclock",
            index=models.Index(fields=["workflow", "is_latest"], name="queuety_clock_workflow"),
        ),
        migrations.AddIndex(
            model_name="slaclock",
            index=queuety.models.fields.SparseIndex(
                fields=["open_status", "due_at"], name="queuety_clock_due"
            ),
        ),
        migrations.AddIndex(
            model_name="slaclock",
            index=queuety.models.fields.SparseIndex(
                fields=["open_status", "tenant", "due_at"], name="queuety_clock_tenant"
            ),
        ),
    ]
