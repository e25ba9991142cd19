"""The model instance that a workflow is about, named without a foreign key."""

from dataclasses import dataclass
from typing import Self

from django.db.models import Model

from queuety.exceptions import InvalidValue
from queuety.text import brief

SUBJECT_LENGTH = 255


@dataclass(frozen=True, slots=True)
class Subject:
    type: str
    id: str

    @classmethod
    def of(cls, instance: object) -> Self:
        if not isinstance(instance, Model):
            raise InvalidValue(f"A subject must be a model instance, not {brief(instance)}.")
        if instance.pk is None:
            raise InvalidValue("A subject must be saved first: this one has no primary key.")
        meta = (instance._meta.concrete_model or instance)._meta
        key = str(meta.pk.to_python(instance.pk))
        if len(key) > SUBJECT_LENGTH:
            raise InvalidValue(f"A subject's key must have at most {SUBJECT_LENGTH} characters.")
        return cls(meta.label_lower, key)
