"""Telling credentials from ordinary values, by their names and by their shapes."""

import re

MASK = "********************"

# Names are split into words, so that `passengers`, `capital` and `author` are not taken for them.
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_WORD = re.compile(
    r"(pass|pwd|auth|jwt|csrf|bearer|sig|sessionid|hmac"
    r"|(api|app|access|secret|private|session|signing|ssh|auth|licen[sc]e|master|encryption)?key"
    r"|\w*(passwd|password|passphrase|passcode|secret|token|cookie|credential|signature"
    r"|authori[sz]ation))s?"
)

_URL_PASSWORD = re.compile(r"(?P<before>://[^\s/:@]*:)[^\s/]+(?=@)")
_HEADER = re.compile(
    r"(?P<before>\b(?:authorization|cookie|x-[\w-]{1,40}-(?:key|token)): *)[^\r\n]+", re.IGNORECASE
)
_SCHEME = re.compile(r"(?P<before>\b(?:Bearer|Basic) +)(?![a-z]+\b(?![-.~+/=]))[\w.~+/=-]{8,}")
# `name=value` in a URL or a connection string, and `"name": "value"` in JSON or Python.
_NAMED = re.compile(
    r"""(?P<before>(?<![\w-])(?P<name>[\w-]{1,60})(?:=|["']: *))"""
    r"""(?:b?"[^"]*"|b?'[^']*'|[^\s&;,"'(){}\[\]]+)"""
)


def is_secret(name: object) -> bool:
    """Return whether a value with this name is likely to be a credential."""
    text = name.decode("latin-1") if isinstance(name, bytes) else name
    words = _WORDS.findall(text[:200]) if isinstance(text, str) else ()
    return any(_SECRET_WORD.fullmatch(word.lower()) for word in words)


def masked(text: str) -> str:
    """Hide the credentials in free text, such as an error message or a URL."""
    for pattern in (_URL_PASSWORD, _HEADER, _SCHEME):
        text = pattern.sub(lambda found: found["before"] + MASK, text)
    return _NAMED.sub(_mask_named, text)


def _mask_named(found: re.Match[str]) -> str:
    name, before = found["name"], found["before"]
    is_in_url = found.string[found.start() - 1 : found.start()] in ("?", "&")
    if name == "key" and before.endswith("=") and not is_in_url:  # It is an argument of `sorted`.
        return found[0]
    if is_secret(name) or (name.startswith("_") and not before.endswith("=")):
        return before + MASK
    return before + masked(found[0][len(before) :])
