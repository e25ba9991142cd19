"""The stored form of a value that its annotation alone could not rebuild.

Each part that state lacks is a dict with the key `$typed`, which names the part's class. That tells
a subclass from its base, or one member of a union from another.
"""

import re
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from dataclasses import MISSING
from datetime import date
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any

from django.utils.functional import Promise

from queuety import codec
from queuety.handlers import annotations, fields, paths
from queuety.handlers.annotations import SCALARS, STORABLE, adapter, has_fields

MARK = codec.TYPED

_COLLECTIONS = (tuple, set, frozenset, deque)
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_NUMBERS = (float, Decimal, complex, Fraction)
_ALWAYS_ALLOWED = {*_COLLECTIONS, *_MAPPINGS, *_NUMBERS, list, int, str, bool, bytearray}


class Unfit(Exception):
    """A value cannot be written or read. The message says why, and holds no part of the value."""


def is_marked(stored: object) -> bool:
    return type(stored) is dict and MARK in stored


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")


class ExactForm:
    """Writes and reads the values of one annotation."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation
        self._classes: dict[str, type] = {}

    def _find(self, path: str) -> type | None:
        if path not in self._classes:  # A subclass may have been imported since the last search.
            allowed = annotations.allowed_by(self._annotation) | _ALWAYS_ALLOWED
            self._classes = {_path(cls): cls for cls in allowed}
        return self._classes.get(path)

    def _is_named(self, cls: object) -> bool:
        return isinstance(cls, type) and self._find(_path(cls)) is cls

    def _name(self, cls: Any) -> str:
        if not self._is_named(cls):
            raise Unfit(
                f"it holds a {getattr(cls, '__name__', 'function')} that its annotation does not "
                "name. Name that class in the annotation, or pass a plain value in its place"
            )
        return _path(cls)

    def _class(self, path: str) -> Any:
        if cls := self._find(paths.renamed(path)):
            return cls
        raise Unfit(
            f"it holds a {path}, which its annotation does not allow or this process has not "
            "imported. If the class has moved, add it to QUEUETY['RENAMED']"
        )

    def write(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls in SCALARS and (cls not in _NUMBERS or Decimal(value).is_finite()):
            return value
        if isinstance(value, date | Promise):
            return value
        if cls is list:
            return list(map(self.write, value))
        if cls is dict and MARK not in value and all(type(key) is str for key in value):
            return {key: self.write(item) for key, item in value.items()}
        if cls not in SCALARS and isinstance(value, STORABLE) and not self._is_named(cls):
            base: Any = next((c for c in (dict, list, tuple) if isinstance(value, c)), None)
            return self.write(base(value)) if base else value
        about: dict[str, Any] = {"class": self._name(cls)}
        if has_fields(cls):
            return self._write_object(value, about)
        if hasattr(value, "get_secret_value"):
            return {MARK: about, codec.SECRET: self.write(value.get_secret_value())}
        if isinstance(value, Enum):
            content = self.write(value.value)
        elif isinstance(value, _MAPPINGS):
            content = [[self.write(key), self.write(item)] for key, item in value.items()]
            if factory := getattr(value, "default_factory", None):
                about["default"] = self._name(factory)
        elif isinstance(value, _COLLECTIONS):
            content = list(map(self.write, value))
            if isinstance(value, set | frozenset):  # Every process must store the same text.
                content.sort(key=codec.encode)
            if isinstance(value, deque):
                about["maxlen"] = value.maxlen
        elif cls in _NUMBERS:
            content = str(value)
        elif cls is bytearray:
            content = bytes(value)
        elif cls is re.Pattern:
            content = [value.pattern, value.flags]
        else:
            content = adapter(cls).dump_python(value, mode="json", round_trip=True)
        return {MARK: about, "value": content}

    def _write_object(self, value: Any, about: dict[str, Any]) -> Any:
        values = fields.attributes_of(value)
        if unset := fields.unset_in(value):
            about["unset"] = unset
        declared = {*fields.fields_of(type(value)), *fields.extras_of(value)}
        if others := [name for name in values if name not in declared]:
            about["attributes"] = others
        is_repeatable = False
        with suppress(Exception):
            is_repeatable = fields.are_same(value, _built(type(value), values, about))
        if not is_repeatable:  # A validator has changed or refused its own output.
            about["as_is"] = True
        return {name: self.write(item) for name, item in values.items()} | {MARK: about}

    def read(self, stored: Any) -> Any:
        if type(stored) is list:
            return list(map(self.read, stored))
        if type(stored) is not dict:
            return stored
        values = {key: self.read(item) for key, item in stored.items() if key != MARK}
        if (about := stored.get(MARK)) is None:
            return values
        if "class" not in about:
            return values["value"]
        if has_fields(cls := self._class(about["class"])):
            return _built(cls, values, about)
        if not values:
            raise Unfit(
                "it holds a secret that was left out of an export. Export the original again with "
                "include_private"
            )
        [content] = values.values()
        if issubclass(cls, Enum) or codec.SECRET in values:
            return cls(content)
        if issubclass(cls, defaultdict):
            return cls(self._class(about["default"]) if "default" in about else None, content)
        if issubclass(cls, _MAPPINGS):
            return cls(dict(content))
        if issubclass(cls, deque):
            return cls(content, about["maxlen"])
        if cls is re.Pattern:
            return re.compile(*content)
        if hasattr(cls, "_fields"):
            return cls(*content)
        if issubclass(cls, _COLLECTIONS) or cls in _ALWAYS_ALLOWED:
            return cls(content)
        return adapter(cls).validate_python(content)


def _built(cls: Any, values: dict[str, Any], about: dict[str, Any]) -> Any:
    """Make a dataclass or a model of the deployed class, from the values of its attributes."""
    known, unset = fields.fields_of(cls), about.get("unset", ())
    others = about.get("attributes", ())
    fields.check_names(cls, (name for name in values if name not in others))
    given = {name: item for name, item in values.items() if name not in (*unset, *others)}
    if about.get("as_is"):
        built, restored = _unvalidated(cls, given), [*unset, *others]
    else:
        source = given.get("root") if getattr(cls, "__pydantic_root_model__", False) else given
        built = adapter(cls).validate_python(source, strict=False, by_alias=True, by_name=True)
        not_passed = [name for name in given if getattr(known.get(name), "init", None) is False]
        restored = [*unset, *others, *not_passed]
    for name in restored:
        if name in getattr(cls, "__private_attributes__", ()):
            built.__pydantic_private__[name] = values[name]
        elif name in known or name in others:
            object.__setattr__(built, name, values[name])
    return built


def _unvalidated(cls: Any, given: dict[str, Any]) -> Any:
    if hasattr(cls, "model_construct"):
        built = cls.model_construct(_fields_set=set(given), **given)
    else:
        built = object.__new__(cls)
        for name, field in cls.__dataclass_fields__.items():
            if name not in given and field.default_factory is not MISSING:
                object.__setattr__(built, name, field.default_factory())
            elif name not in given and field.default is not MISSING:
                object.__setattr__(built, name, field.default)
    for name in fields.fields_of(cls):
        if name in given:
            object.__setattr__(built, name, given[name])
        elif not hasattr(built, name):
            raise Unfit(f"it lacks the field {name!r} of {cls.__name__}. Give that field a default")
    return built
