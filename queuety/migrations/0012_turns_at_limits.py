from importlib import import_module

from django.db import migrations, models

limit_lock_waits = import_module("queuety.migrations.0005_on_time").limit_lock_waits


class Migration(migrations.Migration):
    dependencies = [
        ("queuety", "0011_tenant_indexes"),
    ]

    operations = [
        migrations.RunPython(limit_lock_waits, migrations.RunPython.noop),
        migrations.AddField(
            model_name="limit",
            name="last_served",
            field=models.TextField(
                help_text="The tenant that had the last turn at each priority, as JSON.", null=True
            ),
        ),
        migrations.RunPython(migrations.RunPython.noop, limit_lock_waits),
    ]
