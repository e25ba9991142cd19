"""The public function that erases a subject's or a tenant's work."""

from uuid import UUID

from django.conf import settings
from django.db.models import Model

from queuety.db import database
from queuety.engine.erasure import Erasure
from queuety.exceptions import InvalidValue
from queuety.jobs.tenants import active_tenant, valid_tenant
from queuety.make_async import make_async
from queuety.subjects import Subject


def erase(
    *, subject: Model | None = None, tenant: str | int | UUID | None = None
) -> dict[str, int]:
    """Delete all the work of a subject or a tenant, and all that is stored about that work.

    Return how many `workflows`, plain `jobs`, `schedules`, published `events` and `files` went.
    Unfinished work stops, with no hooks or compensations. A running handler's result is dropped,
    even if that is the handler which calls this, and its dispatches raise `InvalidContext`.

    If you also give a tenant, or one is active, only that tenant's work on the subject is erased,
    because tenants may have rows with the same key. The tenant `""` means its work with no tenant.
    In your transaction the erasure commits with it, and is repeated after the commit. An erasure
    that was interrupted can be run again.
    """
    return erasure_of(subject, tenant).run()


def erasure_of(subject: Model | None, tenant: object) -> Erasure:
    """Check what is to be erased."""
    name, where = valid_tenant(tenant), {}
    if subject is not None:
        where["subject_type"], where["subject_id"] = Subject.of(subject)
        if tenant is None:
            name = active_tenant()
        if tenant is None and not name and _is_in_every_schema(subject):
            raise InvalidValue(
                f"Each schema may have its own {where['subject_type']} {where['subject_id']}, so "
                'name the tenant too. For the work that has no tenant, name the tenant "".'
            )
    if name or (where and tenant is not None):
        where["tenant"] = name
    if not where:
        raise InvalidValue("Name the subject or the tenant whose work is to be erased.")
    return Erasure(database(), where)


def _is_in_every_schema(instance: Model) -> bool:
    """Return whether django-tenants gives each tenant its own table for this model."""
    app = (instance._meta.concrete_model or instance)._meta.app_config
    names = {app.name, f"{type(app).__module__}.{type(app).__name__}"}
    kinds = getattr(settings, "TENANT_TYPES", {})
    lists = [kinds[kind]["APPS"] for kind in kinds if kind != "public"]
    return any(map(names.intersection, [getattr(settings, "TENANT_APPS", ()), *lists]))


aerase = make_async(erase)
