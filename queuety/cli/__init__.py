"""The verbs of `manage.py queuety`. Importing a noun's module declares them."""

from queuety.cli import deadlines, erasure, history, installation, jobs, schedules, workflows

__all__ = ["deadlines", "erasure", "history", "installation", "jobs", "schedules", "workflows"]
