import logging

from django.apps import AppConfig
from django.core.checks import Tags, register
from django.db import connections
from django.db.backends.signals import connection_created
from django.db.models.signals import post_delete, pre_migrate
from django.utils.module_loading import autodiscover_modules

from queuety import checks, clock
from queuety.builders import registry
from queuety.builders.functions import FunctionBuilder
from queuety.db.backends import sqlite
from queuety.jobs import artifacts
from queuety.jobs.requests import Request
from queuety.workflows.definition import Definition


class QueuetyConfig(AppConfig):
    name = "queuety"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        _enable_loggers()
        register(checks.check_settings)
        register(checks.check_database)
        register(checks.check_server, Tags.database)
        register(checks.check_schedules)
        register(checks.check_retention, deploy=True)
        pre_migrate.connect(checks.check_server_before_migrating, self)
        post_delete.connect(artifacts.delete_file, self.get_model("Artifact"))
        # A test runner connects after it has imported the tests, and freezegun with them.
        connection_created.connect(clock.adapt_freezegun)
        connection_created.connect(sqlite.supply_options)
        for connection in connections.all(initialized_only=True):  # Another app may have queried.
            sqlite.supply_options(connection)
        FunctionBuilder.replay = _replay_for_upgrade
        autodiscover_modules(*registry.MODULES)  # They declare jobs and schedules.


def _replay_for_upgrade(workflow_id: int, definition: Definition) -> Request | None:
    from queuety.worker.functions import running  # A process that only dispatches never loads it.

    return running.accept_arguments(workflow_id, definition)


def _enable_loggers() -> None:
    """Enable those of queuety's loggers that were created before Django configured logging.

    A LOGGING setting disables them, unless it sets `disable_existing_loggers` to False.
    """
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] == "queuety" and isinstance(logger, logging.Logger):
            logger.disabled = False
