"""A workflow as a JSON document, and a new run from one.

States stay in their stored encoding, as strings, so that no editor or parser can change a value.
"""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from hashlib import sha256
from typing import Any

from queuety import clock, codec
from queuety.db import catalogue, database, run_keys, workflows
from queuety.db.records import UNSAVED, EventRecord, WorkflowRecord
from queuety.db.tables import CLOCKS, EVENTS, SIGNALS, STEPS, WORKFLOWS, Kind, R, Table
from queuety.durations import valid_moment
from queuety.engine.definitions import family_of
from queuety.engine.unit_of_work import UnitOfWork, apply, transact
from queuety.exceptions import InvalidExport, InvalidState, Mismatch
from queuety.jobs.keys import valid_key
from queuety.jobs.tenants import active_labels, valid_tenant
from queuety.make_async import make_async
from queuety.statuses import ENDED, Event, KeyKind, WorkflowStatus
from queuety.text import brief
from queuety.workflows.context import WorkflowContext
from queuety.workflows.definition import Definition
from queuety.workflows.engine_state import EngineState
from queuety.workflows.history import SET_PRIVATE

FORMAT = "queuety.workflow"
VERSION = 1
MAX_EXPORT_BYTES = 256 * 2**20

#: The columns of each table in format version 1. Ids and database-specific values are left out.
_COLUMNS: dict[Table[Any], str] = {
    WORKFLOWS: "definition_digest created_at encoded_state deadline_at expires_while_waiting "
    "overdue_at status step_index visit step_started_at deadline_exceeded finished_at "
    "error_message memo",
    STEPS: "visit step_index name status started_at finished_at encoded_output undo_state",
    EVENTS: "event step_name created_at message traceback error_type visit started_at "
    "encoded_state",
    SIGNALS: "name encoded_data sent_at",
    CLOCKS: "name spec status is_latest started_at ended_at counting_since used_microseconds "
    "due_at warn_at is_warned pauses visit paused_on_visit",
}
_PARTS: dict[str, Table[Any]] = {
    "steps": STEPS,
    "events": EVENTS,
    "signals": SIGNALS,
    "slas": CLOCKS,
}
_PORTABLE_MEMO = (
    "rounds workflows_started allowed_seconds payload_keys recent_keys undone_from_visit "
    "awaited_step signature location patches began_at first_own_visit was_rewound "
    "imported_at_visit condition_held_at_visit run_at has_late_output seed restarts "
    "accepts_before missed_answers deferred_sla_calls sla_calls_made first_visit has_set_state "
    "set_keys"
)
_NUMBERS = (Kind.INTEGER, Kind.BOOLEAN)
_STATES = ("encoded_state", "encoded_output", "encoded_data", "undo_state")


def export_workflow(id: int, include_private: bool = False) -> dict[str, Any]:
    """Return a versioned document that `replay_workflow` reads, in this or any later release."""

    def export(ctx: WorkflowContext) -> dict[str, Any]:
        db, writer = database(), _Writer(include_private, bool(ctx.definition.function))
        state = codec.merge(ctx.stored_state, ctx.run.state_changes or codec.EMPTY)
        run = replace(ctx.run, encoded_state=state, memo=_portable(ctx.memo))
        document = {
            "format": FORMAT,
            "version": VERSION,
            "id": run.id,
            "name": ctx.definition.name,
            "tenant": run.tenant or None,
            "workflow": writer.write(WORKFLOWS, run),
            "definitions": sorted(set(map(_content, family_of(db, run.definition_digest)))),
            **{
                part: [writer.write(table, each) for each in workflows.rows_of(db, table, run.id)]
                for part, table in _PARTS.items()
            },
        }
        had = db.rows("IdempotencyKey").filter(workflow=run.id, kind=KeyKind.SIGNAL)
        if signal_keys := sorted(had.values_list("text", flat=True)):
            document["signal_keys"] = signal_keys
        document["private_keys_left_out"] = writer.has_left_out
        return document | {"checksum": _checksum(document)}

    return apply(id, export)


def _portable(memo: EngineState) -> str | None:
    # A durable function's step begins afresh, and its notes would name this database's children.
    kept = {name: getattr(memo, name) for name in _PORTABLE_MEMO.split()}
    return EngineState(**kept, notes={} if memo.awaited_step else memo.notes).written()


class _Writer:
    def __init__(self, include_private: bool, is_function: bool) -> None:
        self._include_private = include_private
        self._is_function = is_function
        self.has_left_out = False

    def write(self, table: Table[R], record: R) -> dict[str, object]:
        return {name: self._value(table, name, getattr(record, name)) for name in _columns(table)}

    def _value(self, table: Table[R], name: str, value: Any) -> object:
        if value is None:
            return None
        if name in _STATES and not self._include_private:
            public = self._public(table, name, value)
            self.has_left_out |= public != value
            return public
        kinds = {Kind.INSTANT: datetime.isoformat, Kind.BOOLEAN: bool, Kind.TEXT: str}
        return kinds.get(table.kinds[name], int)(value)  # type: ignore[operator]

    def _public(self, table: Table[R], name: str, value: str) -> str:
        if not (self._is_function and table is STEPS):
            return codec.only_public(value) if value.startswith("{") else value
        # A durable function's steps have queuety's own keys, and the user's values below them.
        if name == "undo_state":
            calls, public = codec.load(value), codec.encoded_without_secrets
            return codec.dump([[spec, args and public(args), *mark] for spec, args, *mark in calls])
        if f'"{SET_PRIVATE}":' in value:
            value = codec.only(value, lambda key: key != SET_PRIVATE)
        return codec.encoded_without_secrets(value)


def _columns(table: Table[R]) -> list[str]:
    return _COLUMNS[table].split()


def _content(definition: Definition) -> str:
    if definition.problem:
        raise Mismatch(definition.problem)
    return definition.content


def _checksum(document: dict[str, Any]) -> str:
    content = {key: value for key, value in document.items() if key != "checksum"}
    return sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def replay_workflow(data: dict[str, Any] | str | bytes) -> int:
    """Import an export as a new run. It arrives paused, unless it had ended.

    Inside a `tenant()` block the run has that tenant, and otherwise it has the original's. An
    export names code to run, so import only one that you trust. The step that was under way starts
    again, and timers and the deadline keep their times. If secrets were left out, the run is
    blocked where it needs them.
    """
    document, db = _verified(data), database()
    try:
        definitions = {d.digest: d for d in map(Definition.read, document["definitions"])}
        active_labels().give_to(run := _read(WORKFLOWS, document["workflow"], state_size=0))
        run.tenant = run.tenant or valid_tenant(document.get("tenant"))
        parts = {
            table: [_read(table, row, workflow_id=0) for row in document.get(part, ())]
            for part, table in _PARTS.items()
        }
        for row in parts[CLOCKS]:
            row.tenant, run.has_slas = run.tenant, True
        definition = definitions[run.definition_digest]
        _prepare_import(run, definition, len(parts[SIGNALS]))
        signal_keys = [valid_key(key, "A key") for key in document.get("signal_keys", ())]
        cautions = list(_cautions(document, definition, run))
    except InvalidExport:
        raise
    except InvalidState as refusal:
        raise InvalidExport(f"The export is oversized. {refusal}") from None
    except (LookupError, TypeError, ValueError, AttributeError, Mismatch) as error:
        raise InvalidExport(f"The export is damaged: {type(error).__name__} {error}.") from None

    def insert(unit: UnitOfWork) -> int:
        for digest, each in definitions.items():
            catalogue.keep_definition(db, digest, each.content)
        db.insert(WORKFLOWS, [run], name=definition.name)
        arrival = EventRecord(UNSAVED, run.id, Event.WORKFLOW_REPLAYED, "", None, clock.now())
        arrival.message = " ".join([f"From an export of #{brief(document.get('id'))}.", *cautions])
        for table, records in parts.items():
            for record in records:
                record.workflow_id = run.id
            db.insert(table, [*records, arrival] if table is EVENTS else records)
        for key in signal_keys:
            run_keys.take_for_signal(db, run.id, key, clock.now())
        return run.id

    for caution in cautions:  # They come before the insert, in case warnings are errors.
        warnings.warn(caution, stacklevel=2)
    return transact(db, insert)


def _verified(data: object) -> dict[str, Any]:
    if isinstance(data, str | bytes):
        if len(data) > MAX_EXPORT_BYTES:
            raise InvalidExport(
                f"The export is oversized: the limit is {MAX_EXPORT_BYTES:,} bytes."
            )
        try:
            data = codec.parse(data.removeprefix("\ufeff") if isinstance(data, str) else data, "It")
        except InvalidState as error:
            raise InvalidExport(f"The export is truncated or damaged. {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise InvalidExport("This is not an export of a queuety workflow.")
    if isinstance(version := data.get("version"), int) and version > VERSION:
        raise InvalidExport(
            f"The export has format version {brief(version)}, which is newer than this queuety "
            f"reads ({VERSION}). Upgrade queuety."
        )
    with suppress(TypeError, ValueError, RecursionError):
        if data.get("checksum") == _checksum(data):
            return data
    raise InvalidExport(
        "The export has been edited: its checksum does not match. To change a value, replay the "
        "original, and fork that with a state."
    )


def _read(table: Table[R], row: dict[str, Any], **others: object) -> R:
    row = {"sent_at": None} | row  # Exports of 0.2.0 and earlier lack it.
    values = {name: row[name] for name in _columns(table)}
    for name, value in values.items():
        if value is not None and not issubclass(
            type(value), int if table.kinds[name] in _NUMBERS else str
        ):
            raise TypeError(f"for {name}")
        if value is not None and table.kinds[name] is Kind.INSTANT:
            values[name] = valid_moment(datetime.fromisoformat(value), name)
        elif name in table.words:
            if value not in table.words[name]:
                raise ValueError(f"for {name}")
            values[name] = table.words[name][value]
        elif value is not None and name in _STATES:
            codec.decode(codec.within_limit(value, "a state of the export"))
    if table is EVENTS:
        others["job_id"] = None
    elif table is CLOCKS:
        others["tenant"] = ""
    record: Callable[..., R] = table.record
    return record(id=UNSAVED, **values, **others)


def _prepare_import(run: WorkflowRecord, definition: Definition, unread_signals: int) -> None:
    """Prepare an imported run. It has no jobs, so its step begins again, unless that is a wait."""
    run.state_size, run.unread_signals = len(run.encoded_state), unread_signals
    memo = EngineState.read(run.memo)
    if definition.function:  # The new run has another id, and may lack private arguments.
        memo.imported_at_visit, memo.accepts_before = run.visit, run.visit + 1
    run.memo = _portable(memo)
    if run.status not in ENDED:
        run.status = WorkflowStatus.PAUSED
    if run.status is WorkflowStatus.COMPLETED or not (
        memo.has_late_output or definition.steps[run.step_index].current(memo).waits
    ):
        run.step_started_at = None


def _cautions(
    document: dict[str, Any], definition: Definition, run: WorkflowRecord
) -> Iterator[str]:
    if document["private_keys_left_out"]:
        if definition.calls_job_functions and run.status is not WorkflowStatus.COMPLETED:
            raise InvalidExport(
                "The arguments of a chain or a batch are private keys, which this export leaves "
                "out. Export it again with include_private."
            )
        yield "Private keys or secrets were left out of this export, and its steps may need them."
    if any(step.names_workflows for step in definition.steps[run.step_index :]):
        yield "It waits for workflows by id, and those ids mean others in another database."


aexport_workflow = make_async(export_workflow)
areplay_workflow = make_async(replay_workflow)
