"""Adding to the running totals."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from enum import StrEnum, auto
from typing import NamedTuple

from queuety.db.backends.base import Database
from queuety.db.tables import table_name
from queuety.text import number_for

#: The period of a total that never starts again.
ALWAYS = datetime(1970, 1, 1, tzinfo=UTC)
KEPT_FOR = timedelta(days=35)


class Series(StrEnum):
    PACE = auto()  # All attempts, by five minutes.
    HOURLY = auto()  # Each handler's, by duration.
    TOTAL = auto()  # The same, for all time.
    QUEUES = auto()  # The queues that have run jobs, with the name in `handler`.
    EXPIRIES = auto()  # Updated by every deadline check.
    THREADS_WANTED = auto()  # Updated while a worker could use more threads.
    # For these, `handler` is a workflow's name, and `failed` means that it missed its deadline.
    DEADLINES = auto()  # By the hour, and by the tenths of its allowance that a run used.
    DEADLINE_TOTALS = auto()  # For all time.
    LONGEST_STEPS = auto()  # Of runs that missed. The step's name follows on a second line.
    # For these, `handler` is an SLA's name.
    SLAS = auto()  # By the hour in which each was met or missed. `failed` means missed.
    SLA_TOTALS = auto()  # For all time.
    SLA_TIMES = auto()  # The time used, on a log scale, by the hour in which each clock ended.

    def of(self, tenant: str | None) -> str:
        """Return its stored name. Tenants' own rows have another, which queries of totals skip."""
        return f"{self}+" if tenant else str(self)


#: These are kept for each tenant as well.
_BY_TENANT = (Series.DEADLINES, Series.LONGEST_STEPS, Series.SLAS, Series.SLA_TIMES)
_BY_PERIOD = (Series.PACE, Series.HOURLY, *_BY_TENANT, *(each.of("any") for each in _BY_TENANT))
#: The bucket of a run that used more than all of its allowance.
OVER = 10


class Cell(NamedTuple):
    series: Series
    period: datetime = ALWAYS
    handler: str = ""
    failed: bool = False
    bucket: int = 0
    tenant: str | None = None


class Amounts(dict[Cell, tuple[float, float]]):
    """A count and its seconds for each cell."""

    def count(self, cell: Cell, seconds: float = 0, tenant: str = "") -> None:
        for each in {cell, cell._replace(tenant=tenant or None)}:
            count, total = self.get(each, (0, 0))
            self[each] = count + 1, total + seconds


def start_of_period(moment: datetime, length: timedelta) -> datetime:
    return moment - (moment - ALWAYS) % length


def add(
    db: Database,
    amounts: Mapping[Cell, tuple[float, float]],
    now: datetime,
    *,
    touches: bool = True,
) -> None:
    """Add a count and its seconds to each cell. Outside a transaction, no lock is held for long."""
    table, rows = table_name("Tally"), []
    for (series, period, *rest, tenant), (count, seconds) in amounts.items():
        key = [series.of(tenant), db.instant(period), *rest]
        row_id = number_for(*key, tenant) if tenant else number_for(*key)
        rows.append((row_id, *key, tenant, int(count), seconds, db.instant(now)))
    changes = [f"{name} = {table}.{name} + excluded.{name}" for name in ("count", "seconds")]
    changes += ["updated_at = excluded.updated_at"] if touches else []
    columns = ["id", *Cell._fields, "count", "seconds", "updated_at"]
    db.upsert(table, columns, rows, ", ".join(changes))


def count_expiries(db: Database, expired: int, now: datetime, *, is_check: bool = False) -> None:
    """Add to the total of expiries, whose `updated_at` is the time of the last deadline check."""
    add(db, {Cell(Series.EXPIRIES): (expired, 0)}, now, touches=is_check)


def forget_old(db: Database, now: datetime) -> None:
    table = table_name("Tally")
    where = (
        f"(series IN {tuple(map(str, _BY_PERIOD))} AND period < %s) "
        f"OR (series = '{Series.QUEUES}' AND updated_at < %s) LIMIT 20000"
    )
    old = db.fetch_by_id("id", f"{table} WHERE {where}", [db.instant(now - KEPT_FOR)] * 2)
    db.delete_ids(table, old)
