"""Arguments and results that are annotated as dataclasses, enums or Pydantic models.

They are stored as plain state. The annotation in the deployed code says what to rebuild.
"""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from queuety import codec
from queuety.exceptions import InvalidState, Mismatch
from queuety.jobs.arguments import Arguments, layers, signature_of

_STORABLE = (str, int, float, bytes, Decimal, UUID, date, time, timedelta, type(None))
_NO_EXTRA = "that needs queuety's 'pydantic' extra. Install django-queuety[pydantic]"


class DoesNotFit(Mismatch):
    """A stored value does not fit the annotation that it has now."""


class Converter:
    """Converts the values of one annotation. `label` names them in errors."""

    def __init__(self, annotation: Any, label: str) -> None:
        self._annotation, self._label = annotation, label

    @cached_property
    def _adapter(self) -> Any:
        from pydantic import TypeAdapter

        return TypeAdapter(self._annotation)

    def _validated(self, value: object) -> Any:
        return self._adapter.validate_python(value, strict=False, by_name=True)

    def _dumped(self, value: object) -> Any:
        return self._adapter.dump_python(value, by_alias=False, round_trip=True, warnings=False)

    def dump(self, value: object) -> object:
        """Return a value as plain state, or raise if it would not come back the same."""
        try:
            valid = self._validated(value)
            plain = _plain(dumped := self._dumped(valid))
            stored = codec.encode(plain, self._label)
            arrived = self._validated(codec.decode(stored))
            # Instances of a class with no `__eq__` can be compared only by their fields.
            is_same = arrived == valid or (
                arrived != self._validated(codec.decode(stored)) and self._dumped(arrived) == dumped
            )
        except InvalidState:
            raise
        except Exception as error:
            raise InvalidState(f"Cannot store {self._label}: {self._explain(error)}.") from None
        if not is_same:
            raise InvalidState(
                f"Cannot store {self._label}: as a {self._name} it would not arrive equal to what "
                "was sent. Look for a subclass, a secret, or a field of another type than its "
                "annotation."
            )
        return plain

    def load(self, stored: object) -> Any:
        try:
            return self._validated(stored)
        except Exception as error:
            raise DoesNotFit(f"Cannot load {self._label}: {self._explain(error)}.") from None

    @property
    def _name(self) -> str:
        return inspect.formatannotation(self._annotation)

    def _explain(self, error: Exception) -> str:
        """Say what is wrong. Values are left out, since they may be private."""
        if not _has_extra():
            return f"it is annotated as {self._name}, and {_NO_EXTRA}"
        from pydantic import ValidationError

        if not isinstance(error, ValidationError):
            return f"{self._name} cannot be converted ({str(error).splitlines()[0]})"
        faults = (
            ": ".join(filter(None, [".".join(map(str, each["loc"])), each["msg"]]))
            for each in error.errors()[:3]
        )
        return f"it does not fit {self._name} ({'; '.join(faults)})"


def _plain(value: Any) -> Any:
    """Convert what Pydantic's Python mode leaves, and the codec does not take."""
    from pydantic_core import to_jsonable_python

    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, _STORABLE):
        return value
    if isinstance(value, Mapping):
        keys = to_jsonable_python(dict.fromkeys(value))
        return dict(zip(keys, map(_plain, value.values()), strict=True))
    if isinstance(value, Set):  # It is sorted so that every process stores the same.
        return sorted(map(_plain, value), key=codec.encode)
    if isinstance(value, Sequence):
        return list(map(_plain, value))
    return to_jsonable_python(value)


class Types:
    """The converters of one function."""

    def __init__(self, signature: inspect.Signature, converters: dict[str, Converter]) -> None:
        self._parameters = signature.parameters
        self._converters = converters
        self.result = converters.pop("return", None)

    def dump_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        return self._convert(Converter.dump, args, kwargs)

    def load_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        return self._convert(Converter.load, args, kwargs)

    def _convert(
        self, convert: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Arguments:
        def converted(parameter: inspect.Parameter | None, value: object) -> object:
            converter = parameter and self._converters.get(parameter.name)
            if not (parameter and converter) or (value is None and parameter.default is None):
                return value
            return convert(converter, value)

        every = self._parameters.values()
        positional = [p for p in every if p.kind <= p.POSITIONAL_OR_KEYWORD]
        rest = {p.kind: p for p in every}
        positional += [rest.get(inspect.Parameter.VAR_POSITIONAL)] * len(args)  # type: ignore[list-item]
        others = rest.get(inspect.Parameter.VAR_KEYWORD)
        return (
            list(map(converted, positional, args)),
            {name: converted(self._parameters.get(name, others), v) for name, v in kwargs.items()},
        )


@lru_cache(maxsize=4096)
def types_of(function: Callable[..., Any]) -> Types | None:
    """Return None if no annotation of the function needs converting, which is usual."""
    try:
        signature = signature_of(function)
    except (TypeError, ValueError):
        return None
    innermost = [*layers(function)][-1]
    name = getattr(innermost, "__name__", "the function")
    annotations = {p.name: p.annotation for p in signature.parameters.values()}
    converters = {}
    for key, written in (annotations | {"return": signature.return_annotation}).items():
        with suppress(Exception):  # It may name a class that is imported only for type checkers.
            holder = SimpleNamespace(__annotations__={key: written})
            scope = getattr(innermost, "__globals__", {})
            annotation = typing.get_type_hints(holder, scope, include_extras=True)[key]
            if key == "return" and is_generator(innermost):
                # The result is what the generator returns, which is the last type of three.
                annotation = (*typing.get_args(annotation), None, None, None)[2]
            if any(map(_needs_converting, _classes_in(annotation))):
                what = "the result" if key == "return" else f"the argument {key}"
                converters[key] = Converter(annotation, f"{what} of {name}")
    return Types(signature, converters) if converters else None


def is_generator(function: Callable[..., Any]) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _classes_in(annotation: Any, depth: int = 10) -> Iterator[type]:
    origin = typing.get_origin(annotation) or annotation
    if depth == 0 or origin in (type, Callable):
        return
    if isinstance(origin, type):
        yield origin
    # An alias made with `type` has a value, and a `NewType` has a supertype.
    inner = (vars(origin).get("__supertype__") if isinstance(origin, typing.NewType) else None,)
    if type(origin).__name__ == "TypeAliasType":
        inner = (origin.__value__,)
    for each in filter(None, (*inner, *typing.get_args(annotation))):
        yield from _classes_in(each, depth - 1)


def _needs_converting(cls: type) -> bool:
    if issubclass(cls, Enum):  # Without the extra, the equal value can stand for the member.
        return _has_extra() or not issubclass(cls, str | int)
    return dataclasses.is_dataclass(cls) or hasattr(cls, "__pydantic_validator__")


def _has_extra() -> bool:
    return find_spec("pydantic") is not None


def stored_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Arguments:
    return types.dump_arguments(args, kwargs) if (types := types_of(function)) else (args, kwargs)


def loaded_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Arguments:
    return types.load_arguments(args, kwargs) if (types := types_of(function)) else (args, kwargs)


def stored_result(function: Callable[..., Any], result: object) -> object:
    types = types_of(function)
    return types.result.dump(result) if types and types.result else result


def loaded_result(function: Callable[..., Any], stored: object) -> Any:
    types = types_of(function)
    return types.result.load(stored) if types and types.result else stored
