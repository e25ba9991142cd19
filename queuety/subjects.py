"""The model instance that work is about, named without a foreign key."""

from datetime import UTC, datetime
from decimal import MAX_PREC, Context, Decimal
from typing import Any, NamedTuple, Self

from django.db.models import CompositePrimaryKey, DecimalField, Model, Q
from django.db.models.functions import Length
from django.db.models.lookups import GreaterThan

from queuety.exceptions import InvalidValue
from queuety.text import brief

SUBJECT_LENGTH = 255
#: A query must state this to use a `TenantIndex`. PostgreSQL cannot infer the test of the length,
#: so it never claims a tenant's next job by reading all that tenant's finished ones.
HAS_TENANT = Q(GreaterThan(Length("tenant"), 0), tenant__gt="")


class Subject(NamedTuple):
    type: str
    id: str

    @classmethod
    def of(cls, instance: object) -> Self:
        if not isinstance(instance, Model):
            raise InvalidValue(f"A subject must be a model instance, not {brief(instance)}.")
        if instance.pk is None:
            raise InvalidValue("A subject must be saved first: this one has no primary key.")
        meta = (instance._meta.concrete_model or instance)._meta
        key = str(_as_loaded(meta.pk, instance.pk))
        if len(key) > SUBJECT_LENGTH:
            raise InvalidValue(f"A subject's key must have at most {SUBJECT_LENGTH} characters.")
        return cls(meta.label_lower, key)


def _as_loaded(field: Any, key: Any) -> object:
    """Return a primary key as a query would give it, so that equal instances are one subject."""
    while field.is_relation:
        field = field.target_field
    if isinstance(field, CompositePrimaryKey):
        return tuple(map(_as_loaded, field, key))
    key = field.to_python(key)
    if isinstance(field, DecimalField) and field.decimal_places is not None:
        return key.quantize(Decimal(1).scaleb(-field.decimal_places), context=Context(MAX_PREC))
    if isinstance(key, datetime) and key.utcoffset() is not None:
        return key.astimezone(UTC)
    return str.__str__(key) if isinstance(key, str) else key
