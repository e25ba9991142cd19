"""Reading from the database that queuety writes to, and counting no further than is useful."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from django.db.models import Model, QuerySet

from queuety.db import database
from queuety.subjects import HAS_TENANT

M = TypeVar("M", bound=Model)
T = TypeVar("T")
U = TypeVar("U")

MAX_COUNTED = 10_000


def rows(model: type[M]) -> QuerySet[M]:
    return model._default_manager.using(database().alias)


def of_tenant(found: QuerySet[M], tenant: str | None) -> QuerySet[M]:
    return found.filter(tenant=tenant) if tenant else found


def has_tenants(model: type[Model]) -> bool:
    # The order keeps PostgreSQL on the index.
    return bool(rows(model).filter(HAS_TENANT).order_by("tenant").values("tenant")[:1])


class Count(int):
    """A count that is shown as `10,000+` if the counting stopped there."""

    is_exact = True

    @classmethod
    def at_least(cls, number: int, *, is_exact: bool) -> Self:
        count = cls(number)
        count.is_exact = is_exact
        return count

    @classmethod
    def within(cls, found: int, most: int | None) -> Self:
        is_exact = most is None or found <= most
        return cls.at_least(found if is_exact else most or 0, is_exact=is_exact)

    @classmethod
    def of(cls, queryset: QuerySet[Any], most: int | None, *in_order: str) -> Self:
        """Count up to a limit. `in_order` keeps PostgreSQL on an index, where it might scan."""
        found = queryset.values_list(*in_order or ["pk"]).order_by(*in_order)
        return cls.within((found if most is None else found[: most + 1]).count(), most)

    def __str__(self) -> str:
        return f"{self:,d}" if self.is_exact else f"{self:,d}+"


@dataclass(frozen=True, slots=True)
class Excerpt(Generic[T]):
    """The first few of some things, with the number that are left out."""

    shown: Sequence[T]
    more: Count

    @classmethod
    def of(cls, things: Sequence[T], most: int | None, total: Count | None = None) -> Self:
        """`total` counts all the things, if `things` are only the first of them."""
        shown, total = things[:most], Count(len(things)) if total is None else total
        return cls(shown, Count.at_least(max(0, total - len(shown)), is_exact=total.is_exact))

    @classmethod
    def of_rows(cls, queryset: QuerySet[Any], most: int) -> Self:
        found = list(queryset[: most + 1])
        total = queryset[: MAX_COUNTED + 1].count() if found[most:] else len(found)
        return cls.of(found, most, Count.within(total, MAX_COUNTED))

    def map(self, change: Callable[[T], U]) -> "Excerpt[U]":
        return Excerpt(list(map(change, self.shown)), self.more)

    def __iter__(self) -> Iterator[T]:
        return iter(self.shown)

    def __len__(self) -> int:
        return len(self.shown)

    @property
    def total(self) -> Count:
        return Count.at_least(len(self.shown) + self.more, is_exact=self.more.is_exact)
