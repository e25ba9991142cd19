"""Ties each kind of record to its model, which is looked up only once Django is set up."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from datetime import UTC, datetime
from enum import Enum, StrEnum
from functools import cache, cached_property
from operator import attrgetter, itemgetter
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from django.apps import apps
from django.db.models import Model

from queuety.db import records
from queuety.db.records import Row

SMALL_STATE = 2**15
IF_SMALL = f"CASE WHEN state_size <= {SMALL_STATE} THEN encoded_state ELSE '' END"


def read_instant(text: str) -> datetime:
    """Parse a stored time. SQLite can hold any text there, which counts as a time far ahead."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return datetime(9000, 1, 1, tzinfo=UTC)


class _Words(dict[str, Any]):
    def __missing__(self, word: str) -> str:
        return word  # A word that a later version has written stays as it is.


class Record(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]
    id: int
    stored: Row


R = TypeVar("R", bound=Record)


class Kind(Enum):
    """The type of a column's values in SQL."""

    INTEGER = "bigint"
    BOOLEAN = "boolean"
    INSTANT = "timestamptz"
    TEXT = "text"


_KINDS = {
    "BooleanField": Kind.BOOLEAN,
    "DateTimeField": Kind.INSTANT,
    "CharField": Kind.TEXT,
    "TextField": Kind.TEXT,
}


@cache
def table_name(model_name: str) -> str:
    return str(apps.get_model("queuety", model_name)._meta.db_table)


class Table(Generic[R]):
    def __init__(
        self, model_name: str, record: type[R], fixed: str = "", derived: str = "", **read_as: str
    ) -> None:
        """`fixed` columns are never updated, and `derived` ones store a property of the record.

        `read_as` has SQL to read in the place of columns.
        """
        self.read_as = read_as
        self.model_name = model_name
        self.record = record
        types = {field.name: field.type for field in fields(record) if field.name != "stored"}
        self._fields = slice(len(types))
        self.fields_of: Callable[[R], Row] = attrgetter(*types)
        self.columns = (*types, *derived.split())
        self.row_of: Callable[[R], Row] = attrgetter(*self.columns)
        self.changing = tuple(name for name in self.columns if name not in fixed.split())
        self.changing_of: Callable[[R], Row] = attrgetter(*self.changing)
        self._changing_in = itemgetter(*map(self.columns.index, self.changing))
        self.words = {
            name: _Words({word.value: word for word in kind})
            for name, kind in types.items()
            if isinstance(kind, type) and issubclass(kind, StrEnum)
        }

    @cached_property
    def model(self) -> type[Model]:
        return apps.get_model("queuety", self.model_name)

    @cached_property
    def name(self) -> str:
        return self.model._meta.db_table

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return {
            field.attname: _KINDS.get(field.get_internal_type(), Kind.INTEGER)
            for field in self.model._meta.fields
        }

    @cached_property
    def instants(self) -> frozenset[str]:
        return frozenset(name for name, kind in self.kinds.items() if kind is Kind.INSTANT)

    def read(self, rows: Iterable[Sequence[Any]]) -> list[R]:
        """Make records of rows whose times are ISO text."""
        make: Callable[..., R] = self.record
        found = []
        for row in map(list, rows):
            for at, convert in self._converters:
                row[at] = row[at] and convert(row[at])
            found.append(make(*row[self._fields], self._changing_in(row)))
        return found

    def record_of(self, instance: Model) -> R:
        """Return a model's instance as a record to read. Deferred columns are None in it."""
        names = self.columns[self._fields]
        values: dict[str, Any] = {name: vars(instance).get(name) for name in names}
        for name, words in self.words.items():
            values[name] = words[values[name]]
        make: Callable[..., R] = self.record
        return make(**values)

    def as_stored(self, record: R) -> R:
        """Return a copy of a record that is known to equal its row."""
        make: Callable[..., R] = self.record
        return make(*self.fields_of(record), self.changing_of(record))

    def stored_value(self, record: R, column: str) -> Any:
        """Return what a column had when the row was read, or None for a new row."""
        return record.stored[self.changing.index(column)] if record.stored else None

    def note_stored(self, record: R, column: str) -> None:
        """Note the stored value of a column that was read later than the rest of its row."""
        at = self.changing.index(column)
        record.stored = (*record.stored[:at], getattr(record, column), *record.stored[at + 1 :])

    @cached_property
    def _converters(self) -> list[tuple[int, Callable[[str], Any]]]:
        by_name = dict.fromkeys(self.instants, read_instant) | {
            name: words.__getitem__ for name, words in self.words.items()
        }
        return [(at, by_name[name]) for at, name in enumerate(self.columns) if name in by_name]


WORKFLOWS = Table("Workflow", records.WorkflowRecord)
#: For transitions, most of which never look at a large state.
SLIM_WORKFLOWS = Table("Workflow", records.WorkflowRecord, encoded_state=IF_SMALL)
STATELESS_WORKFLOWS = Table("Workflow", records.WorkflowRecord, encoded_state="''")
JOBS = Table(
    "Job",
    records.JobRecord,
    fixed="workflow_id visit step_name role handler created_at item arguments "
    "context tenant subject_type subject_id unique_digest payload",
    derived="urgent_line",
    **{
        name: f"CASE WHEN LENGTH({name}) > {SMALL_STATE} THEN '' ELSE {name} END"
        for name in ("arguments", "payload")
    },
)
WHOLE_JOBS = Table("Job", records.JobRecord)
CALLS = Table("Job", records.CallRecord)
SLOTS = Table("Slot", records.SlotRecord)
LIMITS = Table("Limit", records.LimitRecord)
STEPS = Table("Step", records.StepRecord)
EVENTS = Table("LogEvent", records.EventRecord)
SIGNALS = Table("Signal", records.SignalRecord)
WAITS = Table("Wait", records.WaitRecord)
EVENT_WAITS = Table("EventWait", records.EventWaitRecord)
JOINS = Table("Join", records.JoinRecord)
PAGES = Table("ItemPage", records.PageRecord)
CHUNKS = Table("Chunk", records.ChunkRecord)
DEADLINE_RESULTS = Table("DeadlineResult", records.DeadlineResultRecord)
CLOCKS = Table("SlaClock", records.ClockRecord, derived="open_status")
SLA_RESULTS = Table("SlaResult", records.SlaResultRecord)
#: The tables to which a transition adds a workflow's rows, in the order in which it does so.
CHILD_TABLES: tuple[Table[Any], ...] = (
    JOBS,
    STEPS,
    EVENTS,
    SIGNALS,
    WAITS,
    EVENT_WAITS,
    JOINS,
    PAGES,
    DEADLINE_RESULTS,
    CLOCKS,
    SLA_RESULTS,
)
