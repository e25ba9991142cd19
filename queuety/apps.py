from django.apps import AppConfig
from django.core import checks
from django.db.models.signals import post_delete
from django.utils.module_loading import autodiscover_modules

from queuety.checks import check_database, check_schedules, check_settings
from queuety.jobs import artifacts


class QueuetyConfig(AppConfig):
    name = "queuety"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        checks.register(check_settings)
        checks.register(check_database)
        checks.register(check_schedules)
        post_delete.connect(artifacts.delete_file, self.get_model("Artifact"))
        autodiscover_modules("workflows", "jobs", "schedules")  # For what they declare.
