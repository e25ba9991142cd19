"""Users' text, made safe for any database column and any terminal."""

import re
import reprlib

from queuety.exceptions import InvalidValue

NAME_LENGTH = 150

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str, limit: int) -> str:
    """Spell out control characters and lone surrogates, and cut the middle out of a long text."""
    if len(text) > limit:
        kept = limit // 2 - 20
        text = f"{text[:kept]} [{len(text) - 2 * kept:,} characters cut] {text[-kept:]}"
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def brief(value: object) -> str:
    """Show a wrong argument in an error message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number that large"
    return reprlib.repr(value)


def valid_name(name: object, label: str) -> str:
    if not isinstance(name, str) or not name.strip():
        raise InvalidValue(f"{label} must be a string that is not empty, not {brief(name)}.")
    if len(name) > NAME_LENGTH:
        raise InvalidValue(f"{label} must have at most {NAME_LENGTH} characters: {brief(name)}.")
    if _UNPRINTABLE.search(name) or "\n" in name or "\t" in name:
        raise InvalidValue(f"{label} must not contain control characters: {brief(name)}.")
    return str.__str__(name)
