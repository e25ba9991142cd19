"""State as ASCII JSON. A value comes back equal, or is refused. A tuple comes back as a list."""

import json
import re
import sys
from base64 import b64encode
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, time, timedelta
from typing import Any, TypeVar

from django.conf import settings as django_settings
from django.utils.duration import duration_iso_string

from queuety.conf import settings
from queuety.exceptions import InvalidState
from queuety.packing import (
    MAX_DEPTH,
    KeyPacker,
    Packer,
    Refused,
    TooLarge,
    pack_key,
    unpack,
    unpack_key,
)

State = dict[str, Any]
T = TypeVar("T")

EMPTY = "{}"
#: A dict with the key `TYPED` stands for an object. That of a secret has its value under `SECRET`.
TYPED, SECRET = "$typed", "_secret"

#: Writes the engine's own values, which have only JSON's types, with no checks.
dump = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_load = json.JSONDecoder().raw_decode
_load_tagged = json.JSONDecoder(object_hook=unpack).raw_decode


def encode(value: object, label: str = "the state", limit: int | None = None) -> str:
    """Encode a value, or raise InvalidState with the path of the part that cannot be kept."""
    if value is None:
        return "null"
    return encode_with(Packer(limit or settings().max_state_bytes), value, label)


def encode_for_key(value: object) -> str:
    """Encode as `encode` does, but take any enum member as its value, since nobody reads a key."""
    return encode_with(KeyPacker(settings().max_state_bytes), value, "the key")


def encode_with(packer: Packer, value: object, label: str) -> str:
    limit = packer.room
    try:
        packed = packer.pack(value, MAX_DEPTH)
    except Refused as refused:
        raise InvalidState(refused.explain(label)) from None
    except TooLarge:
        raise _too_large(label, limit) from None
    if packer.room < 0 or len(text := dump(packed)) > limit:
        raise _too_large(label, limit)
    return text


class Meter:
    """Adds up values that are to share a state, and raises as soon as they cannot fit in one."""

    def __init__(self, label: str) -> None:
        # A module may build its values before the settings are loaded. No setting is larger.
        self._limit = settings().max_state_bytes if django_settings.configured else 256 * 2**20
        self._label = label
        self._packer = Packer(self._limit)

    def add(self, value: T) -> T:
        with suppress(Refused, TooLarge):  # `encode` will say what is refused, and where it is.
            self._packer.pack(value, MAX_DEPTH)
        if self._packer.room < 0:
            raise _too_large(self._label, self._limit)
        return value


def decode(text: str) -> Any:
    return (_load_tagged if may_have_tags(text) else _load)(text)[0]


def may_have_tags(text: str) -> bool:
    # A search for one character is several times quicker than one for two.
    return "$" in text and '"$' in text


def load(text: str) -> Any:
    return _load(text)[0]


def parse(text: str | bytes, label: str) -> Any:
    """Parse plain JSON that a person has typed or saved."""
    try:
        return json.loads(text)
    except RecursionError:
        raise InvalidState(f"{label} is nested too deeply.") from None
    except ValueError as error:
        raise InvalidState(f"{label} is not valid JSON: {error}.") from None


def plain(value: object) -> str:
    """Convert a value for `json.dumps(default=)`, for a reader that does not know the tags."""
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return duration_iso_string(value)
    return b64encode(value).decode() if isinstance(value, bytes) else str(value)


def merge(state: str, output: str) -> str:
    if output == EMPTY:
        return state
    merged = _load(state)[0]
    merged.update(_load(output)[0])
    return within_limit(dump(merged), "the state")


def with_changes(state: str, changes: str | None) -> str:
    """Return a state with changes on top, without parsing either. Neither may be empty.

    A key may then appear twice. Its later value counts, as with `dict.update`.
    """
    return f"{state[:-1]},{changes[1:]}" if changes else state


def without_changes(state: str, changes: str | None) -> str:
    """Undo `with_changes`."""
    return f"{state[: -len(changes)]}}}" if changes else state


def size_under(state: str, names: Iterable[str]) -> int:
    """Return about the size of a state's values under some keys, counting no numbers.

    The state is parsed only if one of the keys appears in it before a string, a list or a dict.
    """
    keys = map(pack_key, names)
    if not (likely := [key for key in keys if re.search(re.escape(dump(key)) + ':["[{]', state)]):
        return 0
    parsed = _load(state)[0]
    return sum(len(dump(parsed[key])) for key in likely if key in parsed)


def keys(state: str) -> list[str]:
    return list(map(unpack_key, _load(state)[0]))


def only(state: str, wanted: Callable[[str], bool]) -> str:
    """Return the state with only the keys that are wanted."""
    return dump({key: item for key, item in _load(state)[0].items() if wanted(unpack_key(key))})


def without_private_keys(state: str) -> str:
    """Return the state that one workflow passes to another, in which a secret keeps its value."""
    return only(state, lambda key: not key.startswith("_"))


def only_public(state: str) -> str:
    """Do for an encoded state what `public` does."""
    return encoded_without_secrets(without_private_keys(state))


def encoded_without_secrets(text: str) -> str:
    return encode(without_secrets(decode(text)), limit=sys.maxsize) if SECRET in text else text


def pick(state: str, key: str) -> str:
    """Return the value of a key that the state is known to have, still encoded.

    If the key's text occurs only once, that is the key itself, so the rest need not be parsed.
    """
    label = f"{dump(pack_key(key))}:"
    start = state.find(label) + len(label)
    if start < len(label) or state.find(label, start) >= 0:
        return dump(_load(state)[0][pack_key(key)])
    return state[start : _load(state, start)[1]]


def under(key: str, value: str) -> str:
    """Return a state with one key, whose value is encoded already."""
    return f"{{{dump(pack_key(key))}:{value}}}"


def listed(values: Iterable[str]) -> str:
    return f"[{','.join(values)}]"


def split_list(state: str, key: str) -> tuple[str, list[str]]:
    """Return the state without a key, and each item of the list that was under that key."""
    rest = _load(state)[0]
    if (name := pack_key(key)) not in rest:
        raise InvalidState(f"The state has no key {key!r}, which should hold a list.")
    if not isinstance(items := rest.pop(name), list):
        kind = type(decode(dump(items))).__name__
        raise InvalidState(f"The state's {key!r} must be a list, not {kind}.")
    return dump(rest), list(map(dump, items))


def within_limit(text: str, label: str) -> str:
    check_size(len(text), label)
    return text


def check_size(size: int, label: str) -> None:
    if size > (limit := settings().max_state_bytes):
        raise _too_large(label, limit)


def public(state: State) -> State:
    """Return a state without its private keys, and without the values of its secrets."""
    return {key: without_secrets(item) for key, item in state.items() if not key.startswith("_")}


def without_secrets(value: Any) -> Any:
    """Return a value in which each secret has only its class, so that loading it fails."""
    if type(value) is list:
        return list(map(without_secrets, value))
    if type(value) is not dict:
        return value
    if value.keys() == {TYPED, SECRET}:
        return {TYPED: value[TYPED]}
    return {key: without_secrets(item) for key, item in value.items()}


def _too_large(label: str, limit: int) -> InvalidState:
    size = f"{limit // 2**20} MiB" if limit % 2**20 == 0 else f"{limit:,} bytes"
    return InvalidState(
        f"Cannot store {label}: it is over the limit of {size} (QUEUETY['MAX_STATE_BYTES']). "
        "Keep large data in a file or a model, and pass its name or id."
    )
