from django.db import models


class Write(models.Model):
    """What a handler wrote to the database."""

    workflow_id = models.BigIntegerField()
    step = models.CharField(max_length=150)


class ProxyWrite(Write):
    class Meta:
        proxy = True
