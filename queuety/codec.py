"""State as ASCII JSON. A value comes back equal, or is refused. A tuple comes back as a list.

A value that JSON lacks is an object with one tag for its key: `{"$decimal": "1.50"}`.
A user's key that starts with `$` is given a second one.
"""

import json
import math
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from django.db.models import Model, QuerySet
from django.utils.datastructures import MultiValueDict
from django.utils.duration import duration_iso_string
from django.utils.functional import Promise

from queuety.conf import settings
from queuety.exceptions import InvalidState
from queuety.text import brief

State = dict[str, Any]

EMPTY = "{}"
MAX_DEPTH = 100

_PLAIN_BITS = 2000  # Python may refuse to read longer integers in base 10.
# JSON would read these two as one character.
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_SPELLED_KEY = "$~"
_ENUM = (
    "the enum member {!r}, which is not equal to the value that would arrive; pass its .value, "
    "or make its class a StrEnum, IntEnum, TextChoices or IntegerChoices"
)
_LARGE = 1024  # A container of this many bytes is packed once, however often a value holds it.

_dump = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_load = json.JSONDecoder().raw_decode


def encode(value: object, label: str = "the state", limit: int | None = None) -> str:
    """Encode a value, or raise InvalidState with the path of the part that cannot be kept."""
    if value is None:
        return "null"
    return _encode(_Packer, value, label, limit or settings().max_state_bytes)


def encode_for_key(value: object) -> str:
    """Encode as `encode` does, but take any enum member as its value, since nobody reads a key."""
    return _encode(_KeyPacker, value, "the key", settings().max_state_bytes)


def _encode(packer: type["_Packer"], value: object, label: str, limit: int) -> str:
    try:
        text = _dump(packer(limit).pack(value, MAX_DEPTH))
    except _Refused as refused:
        raise InvalidState(refused.explain(label)) from None
    except _TooLarge:
        raise _too_large(label, limit) from None
    if len(text) > limit:
        raise _too_large(label, limit)
    return text


def decode(text: str) -> Any:
    # A search for one character is several times quicker than one for two.
    return (_load_tagged if "$" in text and '"$' in text else _load)(text)[0]


def dump(value: object) -> str:
    """Write the engine's own values, which have only JSON's types, with no checks."""
    return _dump(value)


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
    return within_limit(_dump(merged), "the state")


def with_changes(state: str, changes: str | None) -> str:
    """Return a state with changes on top, without parsing either. Neither may be empty.

    A key may then appear twice. Its later value counts, as with `dict.update`.
    """
    return f"{state[:-1]},{changes[1:]}" if changes else state


def without_changes(state: str, changes: str | None) -> str:
    """Undo `with_changes`."""
    return f"{state[: -len(changes)]}}}" if changes else state


def changes_to(state: str, later: str) -> str | None:
    """Return the changes that `with_changes` put on a state, or None if `later` is not that."""
    if later == state:
        return EMPTY
    return "{" + later[len(state) :] if later.startswith(f"{state[:-1]},") else None


def size_under(state: str, names: Iterable[str]) -> int:
    """Return about the size of a state's values under some keys, counting no numbers.

    The state is parsed only if one of the keys appears in it before a string, a list or a dict.
    """
    keys = map(_pack_key, names)
    if not (likely := [key for key in keys if re.search(re.escape(_dump(key)) + ':["[{]', state)]):
        return 0
    parsed = _load(state)[0]
    return sum(len(_dump(parsed[key])) for key in likely if key in parsed)


def keys(state: str) -> list[str]:
    return list(map(_unpack_key, _load(state)[0]))


def only(state: str, wanted: Callable[[str], bool]) -> str:
    """Return the state with only the keys that are wanted."""
    return _dump({key: item for key, item in _load(state)[0].items() if wanted(_unpack_key(key))})


def only_public(state: str) -> str:
    return only(state, lambda key: not key.startswith("_"))


def pick(state: str, key: str) -> str:
    """Return the value of a key that the state is known to have, still encoded.

    If the key's text occurs only once, that is the key itself, so the rest need not be parsed.
    """
    label = f"{_dump(_pack_key(key))}:"
    start = state.find(label) + len(label)
    if start < len(label) or state.find(label, start) >= 0:
        return _dump(_load(state)[0][_pack_key(key)])
    return state[start : _load(state, start)[1]]


def under(key: str, value: str) -> str:
    """Return a state with one key, whose value is encoded already."""
    return f"{{{_dump(_pack_key(key))}:{value}}}"


def listed(values: Iterable[str]) -> str:
    return f"[{','.join(values)}]"


def split_list(state: str, key: str) -> tuple[str, list[str]]:
    """Return the state without a key, and each item of the list that was under that key."""
    rest = _load(state)[0]
    if (name := _pack_key(key)) not in rest:
        raise InvalidState(f"The state has no key {key!r}, which should hold a list.")
    if not isinstance(items := rest.pop(name), list):
        kind = type(decode(_dump(items))).__name__
        raise InvalidState(f"The state's {key!r} must be a list, not {kind}.")
    return _dump(rest), list(map(_dump, items))


def within_limit(text: str, label: str) -> str:
    check_size(len(text), label)
    return text


def check_size(size: int, label: str) -> None:
    if size > (limit := settings().max_state_bytes):
        raise _too_large(label, limit)


def public(state: State) -> State:
    return {key: value for key, value in state.items() if not key.startswith("_")}


def _too_large(label: str, limit: int) -> InvalidState:
    size = f"{limit // 2**20} MiB" if limit % 2**20 == 0 else f"{limit:,} bytes"
    return InvalidState(
        f"Cannot store {label}: it is over the limit of {size} (QUEUETY['MAX_STATE_BYTES']). "
        "Keep large data in a file or a model, and pass its name or id."
    )


class _TooLarge(Exception):
    pass


class _Refused(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[str | int] = []  # Innermost first.

    def explain(self, label: str) -> str:
        parts = [
            f".{part}" if isinstance(part, str) and part.isidentifier() else f"[{brief(part)}]"
            for part in reversed(self.path)
        ]
        path = "".join(parts[:12]).removeprefix(".") + ("..." if parts[12:] else "")
        return f"Cannot store {label}: {path or 'it'} {self.reason}."


class _Packed(NamedTuple):
    original: object
    result: Any
    size: int
    #: The levels of nesting that were left when it was packed, which are known to be enough.
    depth: int


class _Packer:
    """Turns a value into JSON's types, giving up as soon as it cannot fit in `room` bytes."""

    __slots__ = ("copies", "large", "room")

    def __init__(self, room: int) -> None:
        self.room = room
        # Both are by id, and hold the original so that no other object can take that id.
        self.large: dict[int, _Packed] = {}
        self.copies: dict[int, tuple[object, object]] = {}

    def pack(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            self.room -= len(value)
            if value.isascii() or not _SURROGATE_PAIR.search(value):
                return value
            return {"$str": _spell(value)}
        if kind is int:
            self.room -= (bits := value.bit_length()) // 4
            return value if bits < _PLAIN_BITS else {"$int": hex(value)}
        if kind is dict:
            return self._pack_dict(value, depth)
        if kind is list or kind is tuple:
            return self._pack_list(value, depth)
        if value is None or kind is bool or (kind is float and math.isfinite(value)):
            return value
        return self._pack_other(value, depth)

    def _reuse(self, known: _Packed) -> Any:
        self.room -= known.size
        if self.room < 0:
            raise _TooLarge
        return known.result

    def _pack_dict(self, value: dict[Any, Any], depth: int) -> Any:
        if self.large and (known := self.large.get(id(value))) and known.depth <= depth:
            return self._reuse(known)
        before = self.room
        self.room = before - 4 * len(value)
        if depth == 0 or self.room < 0:
            raise _no_room(depth)
        packed = {}
        for key, item in value.items():
            name = key if type(key) is str and key.isascii() and "$" not in key else _pack_key(key)
            self.room -= len(name)
            try:
                packed[name] = self.pack(item, depth - 1)
            except _Refused as refused:
                refused.path.append(key)
                raise
        if self.room < 0:
            raise _TooLarge
        if before - self.room > _LARGE and depth < MAX_DEPTH:
            self.large[id(value)] = _Packed(value, packed, before - self.room, depth)
        return packed

    def _pack_list(self, value: list[Any] | tuple[Any, ...], depth: int) -> Any:
        if self.large and (known := self.large.get(id(value))) and known.depth <= depth:
            return self._reuse(known)
        before = self.room
        self.room = before - len(value)
        if depth == 0 or self.room < 0:
            raise _no_room(depth)
        packed: list[Any] = []
        try:
            for item in value:
                packed.append(self.pack(item, depth - 1))
                if self.room < 0:
                    raise _TooLarge
        except _Refused as refused:
            refused.path.append(len(packed))
            raise
        if before - self.room > _LARGE and depth < MAX_DEPTH:
            self.large[id(value)] = _Packed(value, packed, before - self.room, depth)
        return packed

    def _pack_other(self, value: Any, depth: int) -> Any:
        if id(value) in self.copies:
            return self.pack(self.copies[id(value)][1], depth)
        if isinstance(value, Enum) and _are_equal(value, value.value):
            return self.pack(value.value, depth)
        if isinstance(value, float | Decimal) and not Decimal(value).is_finite():
            raise _Refused(f"is {value}; pass a finite number, None or a string")
        if isinstance(value, MultiValueDict):
            raise _Refused("has several values for each key; pass its .dict() or dict(it.lists())")
        for base, to_base in _BASES:
            if isinstance(value, base):
                _require_equal(value, copy := to_base(value))
                if isinstance(copy, dict | list | tuple):
                    self.copies[id(value)] = value, copy
                return self.pack(copy, depth)
        for base, tag, write in _WRITERS:
            if isinstance(value, base):
                written = write(value)
                if type(value) is not base:
                    _require_equal(value, _in_zone_of(value, _READERS[tag](written)))
                return {tag: self.pack(written, MAX_DEPTH)}
        if isinstance(value, Enum):
            raise _Refused(f"is {_ENUM.format(value)}")
        raise _Refused(f"is of type {type(value).__name__}; pass {_substitute(value)} instead")


class _KeyPacker(_Packer):
    __slots__ = ()

    def _pack_other(self, value: Any, depth: int) -> Any:
        if isinstance(value, Enum) and not isinstance(value, str | int):
            return self.pack(value.value, depth)
        return super()._pack_other(value, depth)


def _no_room(depth: int) -> Exception:
    if depth == 0:
        return _Refused(f"is nested more than {MAX_DEPTH} levels deep, or contains itself")
    return _TooLarge()


def _are_equal(sent: object, arrived: object) -> bool:
    try:
        return bool(sent == arrived)
    except (TypeError, ValueError):  # Some classes refuse to be compared with any other.
        return False


def _require_equal(sent: object, arrived: object) -> None:
    if not _are_equal(sent, arrived):
        kind = type(arrived).__name__
        raise _Refused(
            f"is of type {type(sent).__name__}, and would arrive as a plain {kind} that is not "
            f"equal to it; convert it to a {kind} yourself, or pass its parts"
        )


def _in_zone_of(sent: Any, arrived: Any) -> Any:
    """Give a time the zone object that it was sent with, so that the two can be compared.

    In an hour that the clock repeats or skips, Python finds no time equal to one in another zone.
    """
    return arrived.replace(tzinfo=sent.tzinfo) if isinstance(arrived, datetime | time) else arrived


def _substitute(value: object) -> str:
    if isinstance(value, Model):
        return "its primary key"
    if isinstance(value, QuerySet):
        return "a list of primary keys"
    if is_dataclass(value) or hasattr(value, "model_dump"):
        return "a dict, or annotate it on a job or a durable function with the 'pydantic' extra,"
    if isinstance(value, Set | Iterator | range):
        return "a list"
    if isinstance(value, bytearray | memoryview):
        return "bytes"
    return "a dict, list, string, number, Decimal, UUID, date, time, timedelta or bytes"


def _pack_key(key: object) -> str:
    text = key if type(key) is str else _key_as_text(key)
    if _SURROGATE_PAIR.search(text):
        return _SPELLED_KEY + _spell(text)
    return f"${text}" if text.startswith("$") else text


def _key_as_text(key: object) -> str:
    text = str(key) if isinstance(key, Promise) else key
    if isinstance(key, Enum) and not isinstance(key, str):
        text = key.value
        if not _are_equal(key, text):
            raise _Refused(f"has as a key {_ENUM.format(key)}")
    if not isinstance(text, str):
        raise _Refused(f"has the key {brief(key)}, which is not a string; pass str(key) instead")
    if (text := str.__str__(text)) not in {key}:
        raise _Refused(
            f"has the key {brief(key)}, which would arrive as a plain str that is not equal to it; "
            "pass str(key) instead"
        )
    return text


def _unpack_key(key: str) -> str:
    return _unspell(key[2:]) if key.startswith(_SPELLED_KEY) else key.removeprefix("$")


def _unpack(packed: State) -> Any:
    for key in packed:
        if key[:1] == "$":
            if read := _READERS.get(key):
                return read(packed[key])
            return {_unpack_key(key): value for key, value in packed.items()}
    return packed


def _spell(text: str) -> str:
    return text.encode("unicode_escape").decode()


def _unspell(text: str) -> str:
    return text.encode().decode("unicode_escape")


def _clock_writer(isoformat: Callable[[Any], str]) -> Callable[[Any], list[Any]]:
    # The zone and fold are kept so that arithmetic across a clock change still comes out right.
    return lambda value: [isoformat(value), value.fold, _zone_key(value)]


def _zone_key(value: datetime | time) -> str | None:
    """Return the name of the value's zone, if that name gives a reader the same offset."""
    if isinstance(key := getattr(value.tzinfo, "key", None), str):
        with suppress(ZoneInfoNotFoundError, ValueError, OSError):
            zone, moment = ZoneInfo(key), value if isinstance(value, datetime) else None
            if zone is value.tzinfo or zone.utcoffset(moment) == value.utcoffset():
                return key
    return None


def _write_span(span: timedelta) -> list[int]:
    # A subclass may give these attributes another meaning, as pendulum's Duration does.
    return [vars(timedelta)[name].__get__(span) for name in ("days", "seconds", "microseconds")]


def _clock_reader(parse: Callable[[str], Any]) -> Callable[[list[Any]], Any]:
    def read(packed: list[Any]) -> Any:
        text, fold, zone = packed
        value = parse(text)
        return value.replace(fold=fold, tzinfo=ZoneInfo(zone) if zone else value.tzinfo)

    return read


_BASES: tuple[tuple[type, Callable[[Any], Any]], ...] = (
    (tuple, tuple),
    (list, list),
    (dict, lambda value: dict(value.items())),
    (str, str.__str__),
    (int, int.__index__),
    (float, float.__float__),
    (Promise, str),
)
_WRITERS: tuple[tuple[type, str, Callable[[Any], Any]], ...] = (
    (datetime, "$datetime", _clock_writer(datetime.isoformat)),
    (date, "$date", date.isoformat),
    (time, "$time", _clock_writer(time.isoformat)),
    (timedelta, "$timedelta", _write_span),
    (Decimal, "$decimal", Decimal.__str__),
    (UUID, "$uuid", UUID.__str__),
    (bytes, "$bytes", lambda value: b64encode(value).decode()),
)
_READERS: dict[str, Callable[[Any], Any]] = {
    "$datetime": _clock_reader(datetime.fromisoformat),
    "$date": date.fromisoformat,
    "$time": _clock_reader(time.fromisoformat),
    "$timedelta": lambda parts: timedelta(*parts),
    "$decimal": Decimal,
    "$uuid": UUID,
    "$bytes": b64decode,
    "$int": lambda digits: int(digits, 16),
    "$str": _unspell,
}
_load_tagged = json.JSONDecoder(object_hook=_unpack).raw_decode
