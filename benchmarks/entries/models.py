from django.db import models


class Entry(models.Model):
    workflow = models.IntegerField()
    step = models.IntegerField()

    def __str__(self) -> str:
        return f"Step {self.step} of workflow {self.workflow}"
