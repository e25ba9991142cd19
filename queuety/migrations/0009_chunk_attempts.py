from importlib import import_module

from django.db import migrations, models

limit_lock_waits = import_module("queuety.migrations.0005_on_time").limit_lock_waits


class Migration(migrations.Migration):
    dependencies = [
        ("queuety", "0008_tenants"),
    ]

    operations = [
        migrations.RunPython(limit_lock_waits, migrations.RunPython.noop),
        migrations.AddField(
            model_name="chunk",
            name="attempt",
            field=models.BigIntegerField(help_text="Of its job. Null counts as 1.", null=True),
        ),
        migrations.RunPython(migrations.RunPython.noop, limit_lock_waits),
    ]
