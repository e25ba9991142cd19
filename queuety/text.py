"""Users' text, made safe for any database column and any terminal."""

import json
import re
import reprlib
import sys
from datetime import timedelta
from decimal import Decimal
from hashlib import sha256

NAME_LENGTH = 150
#: It joins a schedule's name to its tenant. No name contains a tab, so each pair has its own key.
TENANT_SEPARATOR = "\t"

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Brief(reprlib.Repr):
    """Shows any value in a few lines, and never spells out a huge one to do so."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxother = 120  # The default of 30 would make a datetime look like a date.

    def repr_int(self, x: int, level: int) -> str:
        return "a number that large" if x.bit_length() > 128 else repr(x)

    def repr_instance(self, x: object, level: int) -> str:
        if isinstance(x, bytes | bytearray | str | int | Decimal) and sys.getsizeof(x) > 10_000:
            return f"a {type(x).__name__} that large"
        return super().repr_instance(x, level)


def printable(text: str, limit: int) -> str:
    """Spell out control characters and lone surrogates, and cut the middle out of a long text."""
    if len(text) > limit:
        kept = limit // 2 - 20
        text = f"{text[:kept]} [{len(text) - 2 * kept:,} characters cut] {text[-kept:]}"
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: object, limit: int = 200) -> str:
    return printable(" ".join(str(text).split()), limit)


def as_template(text: str) -> str:
    """Escape text so that it can be part of a log message's format string."""
    return text.replace("%", "%%")


def brief(value: object) -> str:
    """Show a wrong argument in an error message."""
    return printable(_Brief().repr(value), 500)


def digest_of(*parts: object) -> str:
    """Return a digest that stands for texts of any length in an index, and compares exactly."""
    return sha256(json.dumps(parts, ensure_ascii=False).encode(errors="surrogatepass")).hexdigest()


def number_for(*parts: object) -> int:
    """Return a digest that fits a column for ids. Use it where a collision would do no harm."""
    return int(digest_of(*parts)[:16], 16) >> 1


def spell_span(span: timedelta, units: int = 2, *, in_days: bool = True) -> str:
    """Format a duration in its largest units, as in `2 h 5 min`."""
    seconds = abs(span.total_seconds())
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else "1 s"
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    days, rest = divmod(round(seconds), 86_400) if in_days else (0, round(seconds))
    parts = [(days, "d"), (rest // 3600, "h"), (rest // 60 % 60, "min"), (rest % 60, "s")]
    first = next(at for at, (count, _) in enumerate(parts) if count)
    return " ".join(f"{count} {unit}" for count, unit in parts[first : first + units] if count)
