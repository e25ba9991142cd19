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
# A name before its value: `"name": ` in JSON or Python, `name=` in a URL, `name = ` and `name: `.
_LABEL = re.compile(r"""(?<![\w-])(?P<name>[\w-]{1,60})(?P<link>["']: *| = |=|: +)""")
# A string, a word or a bracket. A string that has been cut off ends with its line.
_VALUE = re.compile(
    r"""b?"(?:[^"\\\n]|\\.)*+"?|b?'(?:[^'\\\n]|\\.)*+'?|[^\s&;,"'(){}\[\]]+|[({\[\]})]"""
)
#: The start of an error, as in `InvalidToken: ` or `jwt.InvalidToken: `.
_CLASS = re.compile(r"(?:^|failed: |failed with |\| )[\w.]*[a-z][A-Z]\w*$", re.MULTILINE)
_CODE = re.compile(r"[\w.]+[(\[]")


def is_secret(name: object) -> bool:
    """Return whether a value with this name is likely to be a credential."""
    text = name.decode("latin-1") if isinstance(name, bytes) else name
    words = _WORDS.findall(text[:200]) if isinstance(text, str) else ()
    return any(_SECRET_WORD.fullmatch(word.lower()) for word in words)


def holds_a_secret(name: object, value: object) -> bool:
    """Return whether to hide a value for its name. A flag or a count of tokens is no secret."""
    is_count = isinstance(value, int) and str(name).lower().endswith("tokens")
    return not (isinstance(value, bool | None) or is_count) and is_secret(name)


def masked(text: str) -> str:
    """Hide the credentials in free text, such as an error message or a URL."""
    for pattern in (_URL_PASSWORD, _HEADER, _SCHEME):
        text = pattern.sub(lambda found: found["before"] + MASK, text)
    parts, done = [], 0
    for label in _LABEL.finditer(text):
        is_due = label.start() >= done and _labels_a_secret(label)
        if is_due and (end := _end_of_value(text, label.end())) > label.end():
            parts += [text[done : label.end()], MASK]
            done = end
    return "".join([*parts, text[done:]])


def _labels_a_secret(label: re.Match[str]) -> bool:
    text, name, link = label.string, label["name"], label["link"]
    if link[0] in "\"'":
        return name.startswith("_") or is_secret(name)
    if name.lower() == "key":  # Outside a URL, it is an ordinary word or an argument of `sorted`.
        return text[label.start() - 1 : label.start()] in ("?", "&")
    if link == "=":
        return is_secret(name)
    if link == " = " and _CODE.match(text, label.end()):  # It is a line of a traceback.
        return False
    is_class = link != " = " and _CLASS.search(text, max(0, label.start() - 200), label.end("name"))
    return not is_class and any(map(is_secret, _WORDS.findall(name)[-1:]))


def _end_of_value(text: str, start: int) -> int:
    """Return where a word, a string or a whole dict or list ends."""
    depth = 0
    for token in _VALUE.finditer(text, start):
        if not depth and (token.start() > start or token[0] in ")]}"):
            return start
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if not depth:
            return token.end()
    return len(text) if depth else start
