"""Fields and indexes that behave the same on every database, whatever the project's settings."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.core.checks import CheckMessage
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils import timezone

from queuety.subjects import HAS_TENANT, SUBJECT_LENGTH
from queuety.text import NAME_LENGTH

if TYPE_CHECKING:
    DateTimeField = models.DateTimeField[Any, Any]
    CharField = models.CharField[Any, Any]
    TextField = models.TextField[Any, Any]
else:
    from django.db.models import CharField, DateTimeField, TextField


class InstantField(DateTimeField):
    """A moment, stored in UTC and read as an aware datetime, whatever USE_TZ and TIME_ZONE say."""

    def get_db_prep_value(
        self, value: Any, connection: BaseDatabaseWrapper, prepared: bool = False
    ) -> Any:
        if not prepared:
            value = self.get_prep_value(value)
        if not isinstance(value, datetime):
            return value
        if timezone.is_naive(value):
            value = timezone.make_aware(value, timezone.get_default_timezone())
        value = value.astimezone(UTC)
        return value if connection.features.supports_timezones else str(value.replace(tzinfo=None))

    def select_format(self, compiler: Any, sql: str, params: Any) -> Any:
        if compiler.connection.features.supports_timezones and not settings.USE_TZ:
            # Django would hand over local time, which is ambiguous when the clocks go back.
            sql = f"({sql} AT TIME ZONE 'UTC')"
        return sql, params

    def from_db_value(
        self, value: datetime | None, expression: Any, connection: BaseDatabaseWrapper
    ) -> datetime | None:
        if value is None:
            return None
        if value.tzinfo and connection.features.supports_timezones:
            return value.astimezone(UTC)
        return value.replace(tzinfo=UTC)


class NameField(CharField):
    """A name that is compared exactly. MySQL would ignore case, accents and trailing spaces."""

    def db_type(self, connection: BaseDatabaseWrapper) -> str:
        is_mariadb = getattr(connection, "mysql_is_mariadb", False)
        exact = "utf8mb4_nopad_bin" if is_mariadb else "utf8mb4_0900_bin"
        return _collated(super().db_type(connection), exact, connection)

    def check(self, **kwargs: Any) -> list[CheckMessage]:
        # Django warns of a key over 255 characters, but InnoDB's default row format allows 768.
        return [each for each in super().check(**kwargs) if each.id != "mysql.W003"]


class MessageField(TextField):
    """Holds any character, even where a MySQL database's own character set does not."""

    def db_type(self, connection: BaseDatabaseWrapper) -> str:
        return _collated(super().db_type(connection), "utf8mb4_general_ci", connection)


def _collated(column_type: str | None, collation: str, connection: BaseDatabaseWrapper) -> str:
    return (
        f"{column_type} COLLATE {collation}" if connection.vendor == "mysql" else str(column_type)
    )


class SparseIndex(models.Index):
    """Leaves out rows whose first field is null. In InnoDB they form a range of their own."""

    DECIDING_FIELD = 0

    def kept_rows(self) -> models.Q:
        return models.Q(**{f"{self.fields[self.DECIDING_FIELD]}__isnull": False})

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **kwargs: Any) -> Any:
        is_partial = schema_editor.connection.features.supports_partial_indexes
        condition = self.kept_rows() if is_partial else None
        index = models.Index(fields=self.fields, name=self.name, condition=condition)
        return index.create_sql(model, schema_editor, using, **kwargs)


class FinishedIndex(SparseIndex):
    """Leaves out rows whose last field, the time at which they finished, is null."""

    DECIDING_FIELD = -1


class TenantIndex(SparseIndex):
    """Leaves out rows that have no tenant."""

    def kept_rows(self) -> models.Q:
        return HAS_TENANT


def tenant_field() -> NameField:
    """Return the column for a tenant, which is empty if there is none.

    It is never null. It allows null only so that SQLite can add it without copying the table.
    """
    return NameField(max_length=NAME_LENGTH, null=True, db_default="")


def subject_field() -> NameField:
    """Return the column for a subject's model or for its primary key."""
    return NameField(max_length=SUBJECT_LENGTH, null=True)


def choices(vocabulary: type[StrEnum]) -> list[tuple[str, str]]:
    return [(word.value, word.value.replace("_", " ").capitalize()) for word in vocabulary]


def actions(model_name: str, *verbs: str) -> tuple[tuple[str, str], ...]:
    """Return a permission for each thing that the admin can do."""
    return tuple((f"{verb}_{model_name}", f"Can {verb} {model_name}") for verb in verbs)
