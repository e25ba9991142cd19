"""queuety as a backend of Django's tasks, with no flags."""

from importlib import import_module

from django.db import transaction

from driver import Kind
from drivers import queuety

PLAN = {"jobs": {"n": 10_000}, "enqueue": {"n": 4000}}


class Peer(queuety.Peer):
    plans = {"postgres": PLAN, "sqlite": PLAN}

    def connect(self) -> None:
        backend = {"BACKEND": "queuety.backend.QueuetyBackend"}
        self.setup_django(INSTALLED_APPS=["queuety"], TASKS={"default": backend})
        self.job = import_module("drivers._task").job  # `@task` needs configured settings.

    def enqueue(self, kind: Kind, ids: range) -> None:
        for i in ids:
            self.job.enqueue(i)

    def enqueue_bulk(self, kind: Kind, ids: range) -> None:
        with transaction.atomic():
            self.enqueue(kind, ids)
