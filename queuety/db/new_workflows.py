"""Inserting workflows. On PostgreSQL, a single new run and its first rows take one statement."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import count, islice
from operator import attrgetter
from typing import Any, cast

from django.db import Error

from queuety.db import catalogue
from queuety.db.backends.base import Database
from queuety.db.backends.postgresql import PostgreSQL
from queuety.db.records import EventRecord, JobRecord, Row, WorkflowRecord
from queuety.db.tables import EVENTS, JOBS, Kind, Table


@dataclass(slots=True)
class NewWorkflowRecord(WorkflowRecord):
    """A workflow to insert, with the columns that transitions never read."""

    name: str = ""
    parent_id: int | None = None
    is_step: bool | None = None


NEW_WORKFLOWS = Table[WorkflowRecord]("Workflow", NewWorkflowRecord)

#: Each definition adds a query to the statement.
MAX_DEFINITIONS = 10
_FITTING = ([EventRecord], [EventRecord, JobRecord])


class _Columns:
    """A table's columns, apart from its id.

    Most of a small statement's time goes on its parameters. So flags and queuety's own words are
    `written` in the SQL, and only the other columns are `sent`, unless they are empty.
    """

    def __init__(self, table: Table[Any]) -> None:
        self.table = table
        flags = [name for name in table.columns if table.kinds[name] is Kind.BOOLEAN]
        self.written = [*flags, *table.words]
        self.sent = [name for name in table.columns if name not in ("id", *self.written)]
        self.written_of, self.sent_of = attrgetter(*self.written), attrgetter(*self.sent)


@cache
def _tables() -> list[_Columns]:
    return [_Columns(table) for table in (NEW_WORKFLOWS, EVENTS, JOBS)]


class DoesNotFit(Exception):
    """Nothing has been written, because the run needs a transaction of several statements."""


def insert_in_one_statement(
    db: Database,
    run: WorkflowRecord,
    digests: Sequence[str],
    held: int | None,
    added: Sequence[object],
) -> None:
    """Insert a run with its first event, and perhaps a job that has no limits. It gets its id.

    The statement locks the job with the id `held`, if there is one. Raise `DoesNotFit` for any
    other rows, or if that job or a definition with one of the digests is missing.
    """
    has_limits = any(isinstance(record, JobRecord) and record.limits for record in added)
    if [*map(type, added)] not in _FITTING or has_limits or len(digests) > MAX_DEFINITIONS:
        raise DoesNotFit
    sent, written = list[object]([held, *digests]), []
    for columns, record in zip(_tables(), (run, *added), strict=False):
        sent += columns.sent_of(record)
        written.append(columns.written_of(record))
    numbers = dict(zip(dict.fromkeys(filter(None, sent)), count(1)))  # Equal values are sent once.
    sql = _statement(len(digests), tuple(map(numbers.get, sent, sent)), *written)
    params = [value if isinstance(value, str) else str(value) for value in numbers]
    try:
        rows = cast(PostgreSQL, db).fetch_atomically(sql, params)
    except Error as error:
        # A server whose default is SERIALIZABLE may refuse it. Transactions set their own level.
        if db.in_transaction or not db.is_contention(error):
            raise
        raise DoesNotFit from error
    if not rows:
        raise DoesNotFit
    run.id = rows[0][0]


@lru_cache(256)
def _statement(definitions: int, sent: Row, *written: object) -> str:
    """Return the SQL. In `sent`, each value that is not empty is its parameter's number."""
    remaining, inserts = iter(sent), []
    held = next(remaining)
    kinds = dict.fromkeys(islice(remaining, definitions), Kind.TEXT)
    usable = catalogue.usable_definition("postgresql")
    are_stored = " AND ".join(f"({usable % f'v{number}'}) IS NOT NULL" for number in kinds)
    if held:
        kinds[held] = Kind.INTEGER
        are_stored += f" AND EXISTS (SELECT FROM {JOBS.name} WHERE id = v{held} FOR UPDATE)"
    for columns, row in zip(_tables(), written, strict=False):
        literals = row if isinstance(row, tuple) else (row,)
        values = dict(zip(columns.written, map(_literal, literals), strict=True))
        for name, value in zip(columns.sent, remaining, strict=False):
            values[name] = f"v{value}" if value else _literal(value)
            if value:
                kinds[value] = columns.table.kinds[name]
        if "workflow_id" in values:
            values["workflow_id"] = "run.id"
        values = {name: value for name, value in values.items() if value != "NULL"}
        table, names = columns.table.name, ", ".join(values)
        inserts.append(f"INSERT INTO {table} ({names}) SELECT {', '.join(values.values())}")
    run, *others, last = inserts
    given = ", ".join(f"%s::{kind.value} AS v{number}" for number, kind in sorted(kinds.items()))
    parts = [
        f"given AS NOT MATERIALIZED (SELECT {given})",
        f"run AS ({run} FROM given WHERE {are_stored} RETURNING id)",
        *(f"event AS ({insert} FROM given, run)" for insert in others),
    ]
    return f"WITH {', '.join(parts)} {last} FROM given, run RETURNING workflow_id"


def _literal(value: object) -> str:
    return "NULL" if value is None else f"'{value}'"
