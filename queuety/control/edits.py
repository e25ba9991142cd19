"""Changing single values of a state, by their places. The rest of the state is never rewritten."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

from django.utils.dateparse import parse_duration

from queuety import codec
from queuety.exceptions import InvalidValue
from queuety.masking import MASK
from queuety.text import brief, one_line

#: One part of a place: an index or a quoted key in brackets, or a plain key.
_PART = r'\[(\d{1,9}|"(?:[^"\\]|\\["\\])*")\]|(?:^|\.)([^.\[\]]+)'
_READERS: dict[type, Callable[[str], object]] = {
    Decimal: Decimal,
    UUID: UUID,
    date: date.fromisoformat,
    datetime: datetime.fromisoformat,
    time: time.fromisoformat,
    timedelta: parse_duration,
    bool: lambda text: {"true": True, "false": False}[text.lower()],
    int: lambda text: float(text) if "." in text else int(text),
    float: float,
    str: str,
    bytes: str.encode,
}


class Change(NamedTuple):
    #: Such as `campaign.discount`, `payees[1].name` or `hosts["example.com"]`.
    place: str
    #: The new value as it was typed, or None to remove the old one.
    text: str | None


def changed(state: codec.State, changes: Iterable[Change]) -> codec.State:
    """Make changes in a state, and return it. Each place is read as it was before any removal.

    A fork merges the result into its copy, so a key of the state itself cannot be removed.
    """
    found = [(*_locate(state, each.place.strip()), each) for each in changes]
    for holder, key, change in found:
        if change.text is not None:
            holder[key] = _like(holder[key], change.text, change.place)
        elif holder is state:
            raise InvalidValue(f"The state must keep {brief(key)}. Only its parts can be removed.")
    removals = {(id(holder), key): holder for holder, key, change in found if change.text is None}
    for (_, key), holder in sorted(removals.items(), key=lambda each: each[0], reverse=True):
        del holder[key]
    return state


def _locate(state: codec.State, place: str) -> tuple[Any, str | int]:
    """Return the dict or list that holds a place's value, and the value's key or index."""
    if not re.fullmatch(f"(?:{_PART})+", place):
        raise InvalidValue(f"{brief(place)} is not a place such as total or payees[0].name.")
    value: Any = state
    for part in re.finditer(_PART, place):
        holder, key = value, json.loads(part[1], strict=False) if part[1] else part[2]
        if isinstance(key, str) and (key.startswith("_") or key == codec.TYPED):
            raise InvalidValue(f"The key {brief(key)} is private, so it cannot be changed.")
        if key not in _keys_of(holder):
            where = place[: part.start()] or "The state"
            raise InvalidValue(f"{where} has no {brief(key)}. {_contents(holder)}")
        value = holder[key]
    return holder, key


def _keys_of(value: object) -> Any:
    return value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)


def _contents(value: object) -> str:
    if isinstance(value, dict):
        return f"Its keys are: {one_line(', '.join(codec.public(value)), 300) or 'none'}."
    is_list = isinstance(value, list)
    return f"Its length is {len(_keys_of(value))}, from [0]." if is_list else "It is one value."


def _like(old: object, text: str, place: str) -> object:
    """Read a text in the type of the value that it replaces."""
    if isinstance(old, dict | list):
        raise InvalidValue(f"{place} holds other values, so name one of those. {_contents(old)}")
    if MASK in text:
        raise InvalidValue(f"The new {place} has a masked part. Type the whole value.")
    if old is None or (text == "null" and not isinstance(old, str)):
        # There is no type to keep, so a number or a constant is read as in JSON.
        with suppress(InvalidValue):
            if not isinstance(parsed := codec.parse(text, place), dict | list):
                return parsed
        return text
    value = None
    with suppress(KeyError, ValueError, ArithmeticError):
        value = _READERS[type(old)](text)
    if value is None:
        kind = type(old).__name__
        raise InvalidValue(f"{place} must stay of type {kind}, and {brief(text)} is not.")
    if isinstance(value, datetime) and (zone := getattr(old, "tzinfo", None)):
        return value.astimezone(zone) if value.tzinfo else value.replace(tzinfo=zone)
    return value
