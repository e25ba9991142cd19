from queuety.migrations._base import ResumableMigration
from queuety.migrations._indexes import BuildIndex
from queuety.models.fields import SparseIndex


class Migration(ResumableMigration):
    atomic = False

    dependencies = [
        ("queuety", "0022_slas"),
    ]

    operations = [
        BuildIndex(
            model_name="workflow",
            index=SparseIndex(fields=["sla_check_at"], name="queuety_workflow_sla"),
        ),
        BuildIndex(
            model_name="tally",
            index=SparseIndex(fields=["tenant", "series", "period"], name="queuety_tally_tenant"),
        ),
    ]
