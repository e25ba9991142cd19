"""Reading JSON that an operator has typed over a state, so that each value keeps its type."""

from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from django.utils.dateparse import parse_duration

from queuety import codec
from queuety.control.history import checkpoint_after
from queuety.db import database, workflows
from queuety.exceptions import InvalidValue
from queuety.masking import MASK
from queuety.reports.values import visible
from queuety.text import brief

_READERS: dict[type, Callable[[str], object]] = {
    Decimal: Decimal,
    UUID: UUID,
    date: date.fromisoformat,
    datetime: datetime.fromisoformat,
    time: time.fromisoformat,
    timedelta: parse_duration,
    int: int,
    float: float,
    str: str,
    bytes: str.encode,
}


def for_fork(workflow_id: int, step: str | None, typed: Any) -> Any:
    """Return the state to give `fork_workflow`, from the keys that an operator has typed."""
    if not typed or not isinstance(typed, dict):
        return typed
    run = workflows.find(db := database(), workflow_id)
    state = checkpoint_after(db, run, step).state if step else codec.decode(run.whole_state)
    old = {key: state[key] for key in codec.public(state)}  # A secret keeps its value.
    return {key: _like(old.get(key), value, key) for key, value in typed.items()}


def _like(old: Any, new: Any, path: str) -> object:
    """Return `new` in the types of `old`. What was copied as it is shown keeps its old value."""
    if old is not None and (new == MASK or (isinstance(new, str) and new == visible(old))):
        return old
    if isinstance(new, str) and MASK in new:
        raise InvalidValue(f"{path} has a masked part. Type the whole value.")
    if isinstance(new, dict) and isinstance(old, dict | None):
        old = old or {}
        hidden = {key: old[key] for key in old.keys() - codec.public(old).keys()}
        return hidden | {key: _like(old.get(key), new[key], f"{path}.{key}") for key in new}
    if isinstance(new, list) and isinstance(old, list | None):
        return [_like(_model(old or [], n), each, f"{path}[{n}]") for n, each in enumerate(new)]
    if (
        old is None
        or new is None
        or type(new) is type(old)
        or {type(old), type(new)} == {int, float}
    ):
        return new
    try:
        value = _READERS[type(old)](str(new)) if type(new) in (str, int, float) else None
    except (KeyError, ValueError, ArithmeticError):
        value = None
    if value is None:
        raise InvalidValue(
            f"{path} must stay of type {type(old).__name__}, and {brief(new)} is not."
        )
    if isinstance(value, datetime) and old.tzinfo:
        return value.astimezone(old.tzinfo) if value.tzinfo else value.replace(tzinfo=old.tzinfo)
    return value


def _model(items: list[Any], index: int) -> object:
    """Return the item whose type an edited item takes. New items follow a list of one type."""
    if index < len(items):
        return items[index]
    return items[-1] if len(set(map(type, items))) == 1 else None
