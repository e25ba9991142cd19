from queuety.migrations._base import ResumableMigration
from queuety.migrations._indexes import BuildIndex
from queuety.models.fields import SparseIndex


class Migration(ResumableMigration):
    atomic = False

    dependencies = [
        ("queuety", "0019_subjects"),
    ]

    operations = [
        BuildIndex(
            model_name=model,
            index=SparseIndex(
                fields=["subject_id", "subject_type"], name=f"queuety_{model}_subject"
            ),
        )
        for model in ("job", "schedule")
    ]
