"""Checks of names, counts, flags and ids, with messages that name the argument at fault."""

from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from queuety.exceptions import InvalidDefinition, InvalidValue, JobNotFound, WorkflowNotFound
from queuety.text import NAME_LENGTH, brief, printable

T = TypeVar("T")

#: The most calls, states or ids that one call of the API takes.
MAX_ITEMS = 500_000


def at_most(
    items: Iterable[T],
    taker: str,
    error: type[Exception] = InvalidValue,
    most: int = MAX_ITEMS,
    advice: str = "Pass them in several parts.",
) -> Iterator[T]:
    """Yield the items, or raise as soon as there are known to be too many. They may never end."""
    refusal = f"{taker} takes at most {most:,} items, and was given more. {advice}"
    if isinstance(items, Sized) and len(items) > most:
        raise error(refusal)
    for count, item in enumerate(items):
        if count == most:
            raise error(refusal)
        yield item


def valid_name(name: object, label: str, most: int = NAME_LENGTH) -> str:
    if not isinstance(name, str) or not name or name.isspace():
        raise InvalidValue(f"{label} must be a string that is not empty, not {brief(name)}.")
    if len(name) > most:
        raise InvalidValue(f"{label} must have at most {most:,} characters: {brief(name)}.")
    if printable(name, most) != name or "\n" in name or "\t" in name:
        raise InvalidValue(f"{label} must not contain control characters: {brief(name)}.")
    return str.__str__(name)


def valid_count(given: object, label: str, most: int = 2**62) -> int:
    if type(given) is not int or given < 1:
        raise InvalidDefinition(f"{label} must be a positive whole number, not {brief(given)}.")
    if given > most:
        raise InvalidDefinition(f"{label} must be at most {most:,}.")
    return given


def valid_flag(given: object, label: str) -> bool:
    if not isinstance(given, bool):
        raise InvalidDefinition(f"{label} must be True or False, not {brief(given)}.")
    return given


def as_id(value: object) -> int | None:
    """Return a value as an id, or None if no row could have it. Digits count as their number."""
    if isinstance(value, str) and len(value) < 30 and value.strip().isdecimal():
        value = int(value)
    if isinstance(value, int) and not isinstance(value, bool) and 0 < value < 2**63:
        return int(value)
    return None


def valid_visit(given: object) -> int | None:
    """Return a visit as a number. Like an id, it may come as text from a form or a URL."""
    number = 0 if given in (0, "0") and given is not False else as_id(given)
    if number is None and given is not None:
        raise InvalidValue(f"visit must be the visit of a workflow's status, not {brief(given)}.")
    return number


def no_workflow(given: object) -> WorkflowNotFound:
    return WorkflowNotFound(_explain("workflow", given))


def no_job(given: object) -> JobNotFound:
    return JobNotFound(_explain("job", given))


def _explain(noun: str, given: object) -> str:
    if row_id := as_id(given):
        return f"There is no {noun} {row_id}."
    return f"{brief(given)} is not a {noun}'s id. Pass the number that dispatch() returned."
