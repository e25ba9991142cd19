"""System checks. Only the check of the server connects to a database."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from django.apps import AppConfig
from django.core.checks import CheckMessage, Error, Warning
from django.core.management.base import CommandError
from django.db import DEFAULT_DB_ALIAS, DatabaseError, router
from django.db.migrations import Migration
from django.utils.module_loading import import_string

from queuety import conf
from queuety.db import database
from queuety.db.backends.requirements import unmet_requirement
from queuety.exceptions import InvalidContext
from queuety.handlers import paths
from queuety.jobs import middleware
from queuety.jobs.lifecycle import describe
from queuety.schedules import declared


def check_settings(**kwargs: Any) -> list[CheckMessage]:
    problems = list(conf.problems()) or _loading_problems()
    return [Error(problem, id="queuety.E001") for problem in problems]


def _loading_problems() -> list[str]:
    given = conf.settings()
    loaders: dict[str, Callable[[], object]] = {
        "MIDDLEWARE": lambda: middleware.stack_of(tuple(given.middleware)),
        "WEBHOOKS": lambda: given.webhooks and import_string("queuety.webhooks.check_secrets")(),
    }
    problems = list(filter(None, map(_renaming_problem, given.renamed)))
    for key, load in loaders.items():
        try:
            load()
        except Exception as error:
            problems.append(f"QUEUETY[{key!r}] cannot be loaded. {describe(error)}")
    return problems


def _renaming_problem(old: str) -> str | None:
    """Return a problem if an entry of RENAMED leads to nothing."""
    target = paths.renamed(old)
    try:
        pkgutil.resolve_name(target)
    except Exception as error:
        # A module that exists may need packages that only workers have.
        if not _exists_and_fails(target):
            return f"QUEUETY['RENAMED'] leads from {old} to {target}, which does not exist: {error}"
    return None


def _exists_and_fails(path: str) -> bool:
    """Return whether some module on this path is there, and raises when it is imported."""
    parts = path.split(".")
    for name in (".".join(parts[: length + 1]) for length in range(len(parts))):
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            return error.name != name
        except Exception:
            return all(map(str.isidentifier, parts))
    return False


def check_schedules(**kwargs: Any) -> list[CheckMessage]:
    if any(conf.problems()):
        return []
    return [Error(problem, id="queuety.E003") for problem in declared.problems()]


def check_retention(**kwargs: Any) -> list[CheckMessage]:
    if any(conf.problems()) or conf.settings().retention:
        return []
    message = "QUEUETY['RETENTION'] is not set, so finished work and its data are kept for ever."
    hint = "Give each status an age, or silence this check if you prune or keep them on purpose."
    return [Warning(message, hint=hint, id="queuety.W003")]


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


def check_server(databases: Sequence[str] | None = None, **kwargs: Any) -> list[CheckMessage]:
    """Check the server if Django names its database, as `check --database` and `migrate` do."""
    # check_database reports an unknown vendor, and a server that is down may yet be suitable.
    with suppress(InvalidContext, DatabaseError):
        db = database()
        if db.alias in (databases or ()) and (problem := unmet_requirement(db)):
            return [Error(problem, id="queuety.E002")]
    return []


def check_server_before_migrating(
    sender: AppConfig, using: str, plan: Sequence[tuple[Migration, bool]] = (), **kwargs: Any
) -> None:
    """Stop `migrate` before it creates anything on a server that queuety cannot use.

    `call_command`, test runners and `--skip-checks` all migrate without the system checks.
    """
    is_applied = any(each.app_label == sender.label and not backwards for each, backwards in plan)
    if not is_applied or using != router.db_for_write(sender.get_model("Workflow")):
        return
    try:
        problem = unmet_requirement(database())
    except InvalidContext as unsupported:
        problem = str(unsupported)
    if problem:
        raise CommandError(problem)
