"""The text of a limit's key, a unique key or a trigger's key. Equal values give the same text."""

from datetime import UTC, date, datetime, time
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any
from uuid import UUID

from queuety import codec
from queuety.exceptions import InvalidValue
from queuety.packing import MAX_WHOLE
from queuety.validation import valid_name

MAX_KEY_LENGTH = 2**24
#: A row keeps this many characters of a key.
KEY_SHOWN = 1000
#: The time that it takes to write a number in base 10 grows with the square of its length.
MAX_DIGITS = 10_000
_TOO_MANY_DIGITS = 10**MAX_DIGITS


def as_text(key: object) -> str:
    """Return the same text for keys that are equal.

    An id is also the same key whether it came as a number or from a URL.
    """
    if type(key) in (str, UUID) or (type(key) is int and key.bit_length() < 128):
        return valid_length(str(key))
    value = _canonical(codec.decode(codec.encode_for_key(key)))
    if isinstance(value, str | int | UUID) and value == key:
        # Python refuses to write a very long int in base 10, but not a Decimal.
        return str(Decimal(value) if type(value) is int else value)
    return codec.encode(value, "the key")


def valid_key(key: object, label: str) -> str:
    """Return the text of a key that is stored whole. It may be given as a number or a UUID."""
    is_id = isinstance(key, int | UUID) and not isinstance(key, bool)
    return valid_name(as_text(key) if is_id else key, label, KEY_SHOWN)


def valid_length(key: str) -> str:
    if len(key) > MAX_KEY_LENGTH:
        raise InvalidValue(
            f"A key must have at most {MAX_KEY_LENGTH:,} characters, not {len(key):,}. "
            "Use an id or a hash."
        )
    return key


def _canonical(value: Any) -> Any:
    """Return the one form that all equal values share. Booleans stay apart from 0 and 1."""
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_canonical, value))
    if _has_too_many_digits(value):
        raise InvalidValue(
            f"A number in a key must have at most {MAX_DIGITS:,} digits. Use an id or a hash."
        )
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, Decimal):
        return _canonical_decimal(value)
    if not isinstance(value, datetime | time):
        return value
    if (offset := value.utcoffset()) is None:
        return value.replace(tzinfo=None, fold=0)
    if isinstance(value, time):
        return (datetime.combine(date(2000, 1, 2), value, UTC) - offset).timetz()
    try:
        return value.replace(tzinfo=UTC) - offset
    except OverflowError:  # It is within a day of the first or the last date that Python has.
        return value


def _has_too_many_digits(value: object) -> bool:
    if isinstance(value, Decimal):
        return len(str(value).partition("E")[0].lstrip("-").replace(".", "")) > MAX_DIGITS
    return isinstance(value, int) and abs(value) >= _TOO_MANY_DIGITS


def _canonical_decimal(number: Decimal) -> int | float | Decimal:
    if not number or (number.adjusted() < MAX_WHOLE and number == int(number)):
        return int(number)
    if Decimal.from_float(float(number)) == number:
        return float(number)
    return number.normalize(Context(prec=MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX))
