"""The verbs of `manage.py queuety`. Importing a noun's module declares them."""

from queuety.cli import installation, jobs, workflows

__all__ = ["installation", "jobs", "workflows"]
