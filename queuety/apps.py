from django.apps import AppConfig
from django.core import checks
from django.utils.module_loading import autodiscover_modules

from queuety.checks import check_database, check_schedules, check_settings


class QueuetyConfig(AppConfig):
    name = "queuety"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        checks.register(check_settings)
        checks.register(check_database)
        checks.register(check_schedules)
        autodiscover_modules("workflows", "jobs", "schedules")  # For what they declare.
