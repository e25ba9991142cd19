"""An operation: whether it can be done, doing it with its record, and saying what happened."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import Model

from queuety.db import database
from queuety.engine.unit_of_work import UnitOfWork, transact
from queuety.exceptions import InvalidTransition, QueuetyError
from queuety.masking import masked
from queuety.operations.audit import note_action, note_on_installation
from queuety.text import one_line

#: Returns a clause on why an operation cannot be done to a row, or None if it can.
Check = Callable[[Any], str | None]


class Needless(str):
    """The clause of a check that has found the row as the operation would leave it."""


class Refused(InvalidTransition):
    """An operation has changed nothing. `reason` is a clause that can follow "because"."""

    def __init__(self, reason: str, name: str = "", sentence: str = "") -> None:
        super().__init__(sentence or reason)
        self.reason, self.name = reason, name


@dataclass
class Result:
    #: A clause that can follow "but", if the operator may expect more than has happened.
    caveat: str = ""
    #: The name of the model, and the id, of a row that the operation has made.
    made: tuple[str, int] | None = None
    #: The visit whose question it has answered.
    answered: int | None = None
    #: The name of the row that it was done to.
    name: str = ""


@dataclass(frozen=True)
class Target:
    """A kind of row that operations are done to."""

    model: type[Model]
    #: Returns the row that has a key, or raises. Given True, it holds the row until the commit.
    find: Callable[[str, bool], Any]

    def operation(
        self, done: str, *checks: Check, in_bulk: Sequence[Check] = (), locks_first: bool = True
    ) -> Callable[[Callable[..., Result | None]], "Operation"]:
        """Declare an operation. Its function takes the row, and then what the operator gave."""
        return lambda function: Operation(self, function, done, checks, in_bulk, locks_first)


@dataclass(frozen=True)
class Operation:
    target: Target
    function: Callable[..., Result | None]
    #: Ends the message, as in "Workflow order #7 was paused."
    done: str
    checks: Sequence[Check]
    #: Further checks, for a row that the operator has chosen among others.
    bulk_checks: Sequence[Check]
    #: False if it may be slow before it takes the row's lock itself.
    locks_first: bool

    @property
    def name(self) -> str:
        return self.function.__name__.partition("_")[0]

    def refusal(self, row: Any, *, in_bulk: bool = False) -> str | None:
        """Return why it cannot be done to a row, or None."""
        checks = [*self.checks, *(self.bulk_checks if in_bulk else ())]
        return next(filter(None, (check(row) for check in checks)), None)

    def perform(
        self,
        key: object,
        by: str,
        given: Callable[[Any], dict[str, Any]] = lambda row: {},
        *,
        in_bulk: bool = False,
    ) -> Result:
        """Check a row, change it and log who did, in one transaction. Otherwise raise.

        `given` returns the arguments for the row as it is under its lock, or raises `Refused`.
        """

        def work(unit: UnitOfWork) -> Result:
            row = self.target.find(str(key), self.locks_first)
            try:
                arguments = given(row)
                if reason := self.refusal(row, in_bulk=in_bulk):
                    raise Refused(reason)
                result = self.function(row, **arguments) or Result()
            except QueuetyError as error:
                reason = error.reason if isinstance(error, Refused) else as_clause(error)
                sentence = f"{self.subject(row)} was not {self.done}, because {reason}."
                raise Refused(reason, str(row), sentence) from error
            result.name = str(row)
            self._log(row, by, arguments.get("reason"), result.answered)
            return result

        return transact(database(), work)

    def subject(self, name: object) -> str:
        return f"{str(self.target.model._meta.verbose_name).capitalize()} {name}"

    def _log(self, row: Any, by: str, reason: str | None, visit: int | None) -> None:
        note = f"{self.done.capitalize()} {by}" + (f": {reason}" if reason else "")
        match self.target.model._meta.model_name:
            case "workflow":
                note_action(note, [(row.pk, None)], visit)
            case "job":
                note_action(note, [(row.workflow_id, row.pk)])
            case _:
                note_on_installation(f"{self.subject(row)} was {self.done} {by}", row)


def as_clause(error: QueuetyError) -> str:
    """Turn an error into words that can follow "because"."""
    text = re.sub(r"^Cannot [^:]{1,80}: ", "", masked(one_line(error, 2000))).removesuffix(".")
    return re.sub(r"^(The|There|It|Workflow|Machine|No|An?) ", lambda word: word[0].lower(), text)
