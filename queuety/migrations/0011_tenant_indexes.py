from importlib import import_module

from django.db import migrations

import queuety.models.fields

BuildIndex = import_module("queuety.migrations.0006_on_time_indexes").BuildIndex
IN_LINE = ["-priority", "tenant", "rank_at", "run_at", "id"]


class Migration(migrations.Migration):
    atomic = False

    dependencies = [
        ("queuety", "0010_run_time_schedules"),
    ]

    operations = [
        BuildIndex(
            model_name="job",
            index=queuety.models.fields.SparseIndex(
                fields=["ready", "lane", "queue", *IN_LINE], name="queuety_job_ready"
            ),
        ),
        BuildIndex(
            model_name="job",
            index=queuety.models.fields.SparseIndex(
                fields=["gate", *IN_LINE], name="queuety_job_gate"
            ),
        ),
    ]
