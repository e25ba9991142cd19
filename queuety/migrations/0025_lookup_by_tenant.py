from queuety.migrations._base import ResumableMigration
from queuety.migrations._indexes import BuildIndex
from queuety.models.fields import TenantIndex


class Migration(ResumableMigration):
    atomic = False

    dependencies = [
        ("queuety", "0024_audit_records"),
    ]

    operations = [
        BuildIndex(model_name=model, index=TenantIndex(fields=fields, name=name))
        for model, fields, name in (
            ("workflow", ["tenant", "id"], "queuety_workflow_tenant"),
            ("job", ["tenant", "id"], "queuety_job_tenant"),
            ("schedule", ["tenant"], "queuety_schedule_tenant"),
            ("publishedevent", ["tenant"], "queuety_published_tenant"),
        )
    ]
