"""Users' text, made safe for any database column and any terminal."""

import json
import re
import reprlib
from hashlib import sha256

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


def digest_of(*parts: object) -> str:
    """Stands for texts of any length and content in an index, which compares them exactly."""
    return sha256(json.dumps(parts, ensure_ascii=False).encode(errors="surrogatepass")).hexdigest()
