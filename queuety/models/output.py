"""What steps produce apart from the state."""

from django.db import models

from queuety.models.fields import InstantField, MessageField, NameField
from queuety.models.workflow import Workflow
from queuety.text import NAME_LENGTH


class Chunk(models.Model):
    """One value that a generator step has yielded."""

    workflow = models.ForeignKey(
        Workflow, models.CASCADE, db_constraint=False, db_index=False, related_name="chunks"
    )
    position = models.BigIntegerField(help_text="From 1, with no gaps, in the order of commits.")
    job_id = models.BigIntegerField()
    attempt = models.BigIntegerField(null=True, help_text="Of its job. Null counts as 1.")
    encoded_value = models.TextField()

    class Meta:
        indexes = (models.Index(fields=("workflow", "position"), name="queuety_chunk_workflow"),)
        default_permissions = ()

    def __str__(self) -> str:
        return f"Chunk {self.position}"


class Artifact(models.Model):
    """A value or a file that a step has stored. Of several with one key, the newest counts."""

    workflow = models.ForeignKey(
        Workflow, models.CASCADE, db_constraint=False, db_index=False, related_name="artifacts"
    )
    key = NameField(max_length=NAME_LENGTH)
    size = models.BigIntegerField()
    created_at = InstantField()
    path = MessageField(null=True, help_text="Its name in the storage, for bytes and files.")
    is_file = models.BooleanField()
    encoded_value = models.TextField(null=True)

    class Meta:
        indexes = (models.Index(fields=("workflow", "key"), name="queuety_artifact_workflow"),)
        default_permissions = ("view",)

    def __str__(self) -> str:
        return str(self.key)
