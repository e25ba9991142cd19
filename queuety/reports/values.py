"""State and outputs as an operator may see them: public, masked, and of a readable size."""

import json
from itertools import islice

from queuety import codec
from queuety.handlers import arguments
from queuety.handlers.signatures import positional_names
from queuety.masking import MASK, holds_a_secret, is_secret, masked
from queuety.text import printable

MAX_ITEMS = 50
MAX_VALUES = 1000
MAX_STRING_LENGTH = 1000
UNREADABLE = "This value cannot be decoded."


def show(value: object, indent: int | None = 2) -> str:
    return json.dumps(_Abridger().abridge(value), indent=indent, ensure_ascii=False)


def show_encoded(encoded: str) -> str:
    """Format the public part of an encoded value. Return an empty string if there is none."""
    try:
        text = show(codec.decode(encoded))
    except Exception:
        return UNREADABLE
    return "" if text in ("{}", "null") else text


def show_arguments(handler: str, encoded: str, indent: int | None = 2) -> str:
    """Format arguments. A positional one is masked if its name is unknown, as it may be secret."""
    try:
        args, kwargs = arguments.read(encoded)
    except Exception:
        return UNREADABLE
    names = positional_names(handler) if args else []
    unnamed = {f"argument {n + 1}": MASK for n in range(len(names), len(args))}
    return show({**dict(zip(names, args, strict=False)), **unnamed, **kwargs}, indent)


class _Abridger:
    def __init__(self) -> None:
        self._room = MAX_VALUES

    def abridge(self, value: object) -> object:
        self._room -= 1
        shown = max(0, min(MAX_ITEMS, self._room))
        if isinstance(value, dict):
            public = {key: item for key, item in value.items() if not key.startswith("_")}
            return self._abridge_dict(public, shown)
        if isinstance(value, list):
            if len(value) == 2 and shown and _is_header_name(value[0]):
                return [self.abridge(value[0]), self._under(value[0], value[1])]
            items = [self.abridge(item) for item in value[:shown]]
            return [*items, _more(len(value) - shown)] if len(value) > shown else items
        if isinstance(value, int) and value.bit_length() > 1000:
            return f"a number of {value.bit_length():,} bits"
        if value is None or isinstance(value, int | float):
            return value
        text = str(value)
        if len(text) <= MAX_STRING_LENGTH:
            return printable(masked(text), 10 * MAX_STRING_LENGTH)
        # Only the start is shown. The end could be part of a credential whose name is cut off.
        start = printable(masked(text[: 4 * MAX_STRING_LENGTH]), 40 * MAX_STRING_LENGTH)
        return f"{start[:MAX_STRING_LENGTH]} [cut from {len(text):,} characters]"

    def _abridge_dict(self, value: codec.State, shown: int) -> codec.State:
        label = value.get("name", value.get("key"))  # As in {"name": "Cookie", "value": ...}.
        entries = {
            printable(masked(key[: 4 * MAX_STRING_LENGTH]), MAX_STRING_LENGTH): self._under(
                label if key == "value" and _is_header_name(label) else key, item
            )
            for key, item in islice(value.items(), shown)
        }
        return entries | {"…": _more(len(value) - shown)} if len(value) > shown else entries

    def _under(self, name: object, value: object) -> object:
        return MASK if holds_a_secret(name, value) else self.abridge(value)


def _is_header_name(name: object) -> bool:
    return isinstance(name, str | bytes) and len(name.split()) == 1 and is_secret(name)


def _more(count: int) -> str:
    return f"and {count:,} more"
