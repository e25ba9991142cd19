"""Tables for people and JSON for scripts. Users' text is never markup or a control code."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from datetime import datetime, timedelta
from typing import IO, Any

from django.db.models import QuerySet
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from queuety import codec
from queuety.masking import masked
from queuety.reports import moments
from queuety.reports.counting import Excerpt
from queuety.text import one_line, printable, spell_span

MAX_TEXT_LENGTH = 100_000
#: In a pipe, lines are left whole.
PIPE_WIDTH = 10_000

#: A table leaves these columns out if they are empty, since many projects never fill them.
_OPTIONAL_COLUMNS = ("tenant", "problem")
_STYLES = {"failed": "red", "buried": "red", "completed": "green", "paused": "yellow"}


class Terminal:
    def __init__(self, out: IO[str], err: IO[str], options: Mapping[str, Any]) -> None:
        self.wants_json: bool = options["json"]
        self.verbosity: int = options["verbosity"]
        self._out = out
        self._console, self._errors = (
            Console(
                file=stream,
                width=None if stream.isatty() else PIPE_WIDTH,
                force_terminal=options["force_color"] or stream.isatty(),
                color_system=None if options["no_color"] else "auto",
            )
            for stream in (out, err)
        )

    def json(self, data: object) -> None:
        if self.wants_json:
            self.write(json.dumps(data, default=_plain) + "\n")

    def write(self, ascii_text: str) -> None:
        self._out.write(ascii_text)
        self._out.flush()

    def say(self, text: object, style: str = "") -> None:
        if not self.wants_json:
            self._console.print(Text(printable(str(text), MAX_TEXT_LENGTH), style), soft_wrap=True)

    def heading(self, text: str) -> None:
        self.say(f"\n{text}", "bold")

    def done(self, sentence: str, data: object) -> None:
        self.json(data)
        if self.verbosity:
            self.say(sentence)

    def made(self, new_id: int) -> None:
        """Print a new id alone, so that a shell can capture it."""
        self.json({"id": new_id})
        self.say(new_id)

    def warn(self, text: object) -> None:
        self._errors.print(Text(one_line(text, 2000), "yellow"), soft_wrap=True)

    def facts(self, facts: Mapping[str, object]) -> None:
        known = {
            _title(name): value for name, value in facts.items() if value not in (None, [], "")
        }
        for label, value in known.items():
            self.say(f"{label:{max(map(len, known))}}  {_cell(value)}")

    def table(
        self, lines: Sequence[Any], columns: Iterable[str] = (), empty: str = "None."
    ) -> None:
        """Print a table, in which each line is a dict or a dataclass."""
        if self.wants_json or not lines:
            return self.say(empty)
        found = [line if isinstance(line, dict) else _plain(line) for line in lines]
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        shown = [
            name
            for name in columns or found[0]
            if name not in _OPTIONAL_COLUMNS or any(line[name] for line in found)
        ]
        for name in shown:
            is_number = any(isinstance(line[name], int | float) for line in found)
            table.add_column(
                _title(name), justify="right" if is_number else "left", overflow="fold"
            )
        for line in found:
            texts = (_cell(line[name]) for name in shown)
            table.add_row(*(Text(text, _STYLES.get(text, "")) for text in texts))
        return self._console.print(table)

    def listing(self, lines: Sequence[Any], columns: Iterable[str] = ()) -> None:
        self.json(lines)
        self.table(lines, columns)

    def report(self, data: dict[str, Any], tables: dict[str, Any]) -> None:
        """Print data with its tables as JSON, and under "more" what each excerpt leaves out."""
        more = {name: each.more for name, each in tables.items() if isinstance(each, Excerpt)}
        self.json(data | {name: list(each) for name, each in tables.items()} | {"more": more})

    def tables(self, tables: Mapping[str, Any]) -> None:
        """Print each table that has lines under its name, and say how many lines it leaves out."""
        for name, lines in tables.items():
            if lines:
                self.heading(_title(name))
                self.table(list(lines))
            if isinstance(lines, Excerpt) and lines.more:
                self.say(f"And {lines.more} more.")

    def first_rows(
        self, found: QuerySet[Any], limit: int, line: Callable[[Any], object], notes: Iterable[str]
    ) -> None:
        """List the first rows. What is left out is said on standard error, apart from the data."""
        first = list(found[: limit + 1])
        self.listing(list(map(line, first[:limit])))
        for note in [*notes, *(["There are more. See --limit."] if first[limit:] else [])]:
            self.warn(note)

    def progress(self) -> Progress:
        """Return progress bars, which are drawn on standard error if that is a terminal."""
        return Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=self._errors,
            transient=True,
            disable=not self._errors.is_terminal,
            redirect_stdout=False,
        )


def _title(name: str) -> str:
    if name == "run_at":  # "Run" alone would read as a run of a workflow.
        return "Run at"
    return name.removeprefix("is_").removesuffix("_at").replace("_", " ").capitalize()


def _cell(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case datetime():
            return moments.local(value)
        case timedelta():
            return spell_span(value)
        case list():
            return ", ".join(map(_cell, value))
    return one_line(masked(str(value)))


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value.total_seconds() if isinstance(value, timedelta) else codec.plain(value)
