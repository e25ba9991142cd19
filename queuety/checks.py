"""System checks. None of them connects to a database."""

from collections.abc import Callable
from typing import Any

from django.core.checks import CheckMessage, Error, Warning
from django.db import DEFAULT_DB_ALIAS
from django.utils.module_loading import import_string

from queuety import conf
from queuety.db import database
from queuety.exceptions import InvalidContext
from queuety.jobs import middleware
from queuety.jobs.outcomes import describe
from queuety.schedules import declared


def check_settings(**kwargs: Any) -> list[CheckMessage]:
    problems = list(conf.problems()) or _loading_problems()
    return [Error(problem, id="queuety.E001") for problem in problems]


def _loading_problems() -> list[str]:
    given, problems = conf.settings(), []
    loaders: dict[str, Callable[[], object]] = {
        "MIDDLEWARE": lambda: middleware.stack_of(tuple(given.middleware)),
        "WEBHOOKS": lambda: given.webhooks and import_string("queuety.webhooks.check_secrets")(),
    }
    for key, load in loaders.items():
        try:
            load()
        except Exception as error:
            problems.append(f"QUEUETY[{key!r}] cannot be loaded. {describe(error)}")
    return problems


def check_schedules(**kwargs: Any) -> list[CheckMessage]:
    if any(conf.problems()):
        return []
    return [Error(problem, id="queuety.E003") for problem in declared.problems()]


def check_database(**kwargs: Any) -> list[CheckMessage]:
    try:
        db = database()
    except InvalidContext as unsupported:
        return [Error(str(unsupported), id="queuety.E002")]
    messages: list[CheckMessage] = []
    if db.alias != DEFAULT_DB_ALIAS:
        messages.append(
            Warning(
                f"queuety's tables are in the database {db.alias!r}, so dispatch is not atomic "
                "with transactions on 'default'.",
                hint="Dispatch from transaction.on_commit(), and silence this check.",
                id="queuety.W001",
            )
        )
    if advice := db.better_settings():
        messages.append(
            Warning(
                f"With its present settings, the database {db.alias!r} may keep workers and your "
                "own transactions waiting for locks, or refuse them.",
                hint=advice,
                id="queuety.W002",
            )
        )
    return messages
