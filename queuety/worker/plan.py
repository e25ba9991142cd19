"""What a worker was asked to do, and what a new process needs in order to do it."""

import pickle
from dataclasses import dataclass
from typing import Self

import django
from django.conf import global_settings, settings
from django.db import connections

from queuety.db.queues import Queues
from queuety.statuses import HOOK_QUEUE, Lane


@dataclass(frozen=True, slots=True)
class Plan:
    queues: Queues = None
    threads: int = 4
    processes: int = 1
    drain: bool = False
    grace: float = 25
    max_jobs: int | None = None
    max_memory: int | None = None  # In MB.
    verbosity: int = 1


def queues_of(lane: Lane, queues: Queues) -> Queues:
    if lane is Lane.HOOKS:
        return [HOOK_QUEUE]
    return [*queues, HOOK_QUEUE] if queues and lane is Lane.ALONE else queues


@dataclass(frozen=True, slots=True)
class Project:
    """Children are spawned, not forked, so they share no connection and set Django up afresh."""

    #: Only where no settings module has them all, as after `configure()` or in a test.
    pickled_settings: bytes | None
    #: A test runner changes these in place.
    database_names: dict[str, str]

    @classmethod
    def of_this_process(cls) -> Self:
        names = {alias: database["NAME"] for alias, database in connections.settings.items()}
        if settings.SETTINGS_MODULE:
            return cls(None, names)
        # Reading through `settings` would object to unused defaults, such as an empty SECRET_KEY.
        held = settings._wrapped  # type: ignore[misc]
        values = {name: getattr(held, name) for name in dir(held) if name.isupper()}
        given = {k: v for k, v in values.items() if v != getattr(global_settings, k, None)}
        given.pop("SETTINGS_MODULE", None)
        return cls(pickle.dumps(given), names)

    def set_up(self) -> None:
        if self.pickled_settings and not settings.configured:
            settings.configure(**pickle.loads(self.pickled_settings))
        for alias, name in self.database_names.items():
            connections.settings[alias]["NAME"] = name
        django.setup()
