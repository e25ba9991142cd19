"""Declaring verbs, and reading their arguments."""

import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from queuety import codec, durations
from queuety.conf import settings
from queuety.exceptions import InvalidValue
from queuety.operations.base import Operation

F = TypeVar("F", bound=Callable[..., object])
Argument = tuple[str, dict[str, Any]]

MAX_LINES = 100_000
NOUNS = {
    "workflow": "Inspect and control workflows.",
    "job": "Inspect and control jobs.",
    "queue": "Inspect, pause and resume queues.",
    "schedule": "Inspect and control schedules.",
    "worker": "List and restart the processes of workers.",
    "deadlines": "Check and list deadlines.",
    "deploy": "Check this code against the work that is stored.",
}


@dataclass(frozen=True, slots=True)
class Verb:
    """`function` is given the terminal, and then the arguments by name."""

    words: list[str]
    function: Callable[..., object]
    arguments: tuple[Argument, ...]
    help: str | None

    @property
    def parameters(self) -> list[str]:
        return [name.removeprefix("--").replace("-", "_") for name, _ in self.arguments]


VERBS: list[Verb] = []


def verb(words: str, *arguments: Argument, does: Operation | None = None) -> Callable[[F], F]:
    """Declare a verb. Its help is the docstring of its function, or of the operation it does."""

    def declare(function: F) -> F:
        text = (does.function if does else function).__doc__
        VERBS.append(Verb(words.split(), function, arguments, text))
        return function

    return declare


def argument(name: str, help: str, **options: Any) -> Argument:
    return name, {"help": help, **options}


def flag(name: str, help: str) -> Argument:
    return argument(name, help, action="store_true")


DURATION = "Such as 90s, 15m, 1h30m or 2d."
TENANT = argument("--tenant", "Only this tenant's.")
FOR_TENANT = argument("--tenant", "The tenant that the run is for.")
LIMIT = argument("--limit", "The most lines to show (50).", type=int, default=50, metavar="N")


def add_verbs(parser: ArgumentParser) -> None:
    # People also type Django's own options after the verb.
    common = ArgumentParser(add_help=False, argument_default=SUPPRESS)
    common.add_argument("--json", action="store_true", help="Print JSON, for scripts.")
    common.add_argument("-v", "--verbosity", type=int, choices=range(4), help=SUPPRESS)
    common.add_argument("--settings", help=SUPPRESS)
    for name in ("--no-color", "--force-color", "--traceback"):
        common.add_argument(name, action="store_true", help=SUPPRESS)
    parser.add_argument("--json", action="store_true", help="Print JSON, for scripts.")
    nouns = parser.add_subparsers(required=True, metavar="noun")
    groups = {
        noun: nouns.add_parser(noun, help=text).add_subparsers(required=True, metavar="verb")
        for noun, text in NOUNS.items()
    }
    for each in VERBS:
        group, text = groups.get(each.words[0], nouns), each.help
        leaf = group.add_parser(each.words[-1], parents=[common], help=text, description=text)
        leaf.set_defaults(verb=each)
        for name, options in each.arguments:
            leaf.add_argument(name, **options)


def valid_limit(limit: int) -> int:
    if not 0 < limit <= MAX_LINES:
        raise InvalidValue(f"--limit must be from 1 to {MAX_LINES:,}, not {limit}.")
    return limit


def read_duration(given: str | None) -> timedelta | None:
    return None if given is None else durations.parse(given)


def read_file(path: str, most: int) -> bytes:
    """Read a file of bounded size. The path `-` stands for standard input."""
    try:
        with open(
            sys.stdin.fileno() if path == "-" else Path(path), "rb", closefd=path != "-"
        ) as file:
            content = file.read(most + 1)
    except OSError as error:
        raise InvalidValue(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > most:
        raise InvalidValue(f"{path} is over the limit of {most:,} bytes.")
    return content


def read_json(given: str | None, label: str) -> Any:
    """Read an argument that is JSON, `@file`, or `-` for standard input."""
    if given is None:
        return None
    is_file = given == "-" or given.startswith("@")
    most = 4 * settings().max_state_bytes
    return codec.parse(read_file(given.removeprefix("@"), most) if is_file else given, label)
