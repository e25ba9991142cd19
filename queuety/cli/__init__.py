"""The verbs of `manage.py queuety`. Importing a noun's module declares them."""

from queuety.cli import history, installation, jobs, workflows

__all__ = ["history", "installation", "jobs", "workflows"]
