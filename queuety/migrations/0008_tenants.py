from importlib import import_module

from django.db import migrations

import queuety.models.fields

limit_lock_waits = import_module("queuety.migrations.0005_on_time").limit_lock_waits


class Migration(migrations.Migration):
    dependencies = [
        ("queuety", "0007_state_changes"),
    ]

    operations = [
        migrations.RunPython(limit_lock_waits, migrations.RunPython.noop),
        migrations.AddField(
            model_name="workflow",
            name="tenant",
            field=queuety.models.fields.NameField(db_default="", max_length=150, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="tenant",
            field=queuety.models.fields.NameField(db_default="", max_length=150, null=True),
        ),
        migrations.RunPython(migrations.RunPython.noop, limit_lock_waits),
    ]
