"""Performing operations from the command line, and saying what they did."""

from collections.abc import Callable, Collection
from typing import Any

from django.core.management import CommandError

from queuety.cli.terminal import Terminal
from queuety.exceptions import QueuetyError
from queuety.operations.base import Needless, Operation, Refused

#: Ends the log's note of an action, where the admin's note has the name of the user.
BY_COMMAND = "from the command line"


def perform(
    terminal: Terminal,
    operation: Operation,
    key: object,
    shown: Callable[[], object],
    /,
    **given: Any,
) -> None:
    """Perform an operation on one row. `shown` returns what to print as JSON afterwards.

    A row that needs no change is no error, so that a script can be run again.
    """
    try:
        result = operation.perform(key, BY_COMMAND, lambda row: given)
    except Refused as refusal:
        if not isinstance(refusal.reason, Needless) or any(given.values()):
            raise
        terminal.done(str(refusal), shown())
        return
    if result.made:
        terminal.made(result.made[1])
    else:
        terminal.done(f"{operation.subject(result.name)} was {operation.done}.", shown())
    if result.caveat:
        terminal.warn(f"But {result.caveat}.")


def perform_each(
    terminal: Terminal, operation: Operation, ids: Collection[Any], doing: str
) -> None:
    """Give each row a transaction of its own, so that a refusal does not stop the others."""
    done, refusals, keys = [], [], list(dict.fromkeys(ids))
    with terminal.progress() as bars:
        for key in bars.track(keys, description=doing):
            try:
                operation.perform(key, BY_COMMAND, in_bulk=len(keys) > 1)
                done.append(int(key))
            except QueuetyError as refusal:
                if not isinstance(getattr(refusal, "reason", None), Needless):
                    refusals.append(str(refusal))
    if done or not refusals:
        say_how_many(terminal, operation, done)
    if refusals:
        raise CommandError(" ".join(refusals))


def say_how_many(terminal: Terminal, operation: Operation, ids: list[int]) -> None:
    names = operation.target.model._meta
    noun = names.verbose_name if len(ids) == 1 else names.verbose_name_plural
    sentence = f"{operation.done.capitalize()} {len(ids):,} {noun}."
    terminal.done(sentence, {operation.done: sorted(ids)})
