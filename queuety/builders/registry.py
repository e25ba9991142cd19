"""Workflows that can be dispatched by name."""

import sys
from contextlib import suppress
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.apps import apps
from django.db.models import Model

from queuety.exceptions import InvalidDefinition, InvalidValue
from queuety.make_async import make_async
from queuety.text import brief, one_line

if TYPE_CHECKING:
    from queuety.builders.dispatchable import Dispatchable

#: The modules of each installed app that are imported at start-up.
MODULES = ("workflows", "jobs", "schedules")

_registered: dict[str, "Dispatchable"] = {}


def register(builder: "Dispatchable") -> None:
    """Register a workflow. An equal one may come again, if its module is imported twice."""
    known = _registered.setdefault(builder.name, builder)
    if known._fingerprint != builder._fingerprint:
        raise InvalidDefinition(
            f"Another workflow is registered as {builder.name!r} already. Give each its own name."
        )


def find(name: object) -> "Dispatchable":
    if isinstance(name, str) and name in _registered:
        return _registered[name]
    registered = one_line(", ".join(sorted(_registered)), 200) or "none"
    modules = (f"{app.name}.{each}" for app in apps.get_app_configs() for each in MODULES)
    imported = [each for each in modules if each in sys.modules and not each.startswith("queuety.")]
    raise InvalidValue(
        f"No workflow is registered as {brief(name)}. It must be in the workflows module of an app "
        "in INSTALLED_APPS, and a builder must end with .register(). Modules found: "
        f"{one_line(', '.join(imported), 150) or 'none'}. Registered: {registered}."
    )


def current_digest(name: str) -> str | None:
    """Return the digest that a run would get if it were dispatched by this name now."""
    with suppress(KeyError, InvalidDefinition):
        return _registered[name]._definitions[0].digest
    return None


def dispatch(
    name: str,
    state: dict[str, Any] | None = None,
    *,
    deadline: datetime | timedelta | None = None,
    idempotency_key: str | None = None,
    unique_key: str | int | UUID | None = None,
    subject: Model | None = None,
    run_at: datetime | None = None,
) -> int:
    """Dispatch the workflow that `.register()` has made known under this name."""
    return find(name).dispatch(
        state,
        deadline=deadline,
        idempotency_key=idempotency_key,
        unique_key=unique_key,
        subject=subject,
        run_at=run_at,
    )


adispatch = make_async(dispatch)
