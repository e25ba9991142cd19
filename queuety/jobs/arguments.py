"""The arguments of a job function: checked against its signature, stored, and given to keys."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from queuety import codec
from queuety.exceptions import InvalidValue

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

#: Arguments are stored as one dict, with the positional ones under this key.
POSITIONAL = "*args"

_signature = lru_cache(maxsize=1024)(inspect.signature)


def check(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if problem := _misfit(function, len(args), tuple(kwargs)):
        name = f"{function.__name__}{_signature(function)}"
        raise InvalidValue(f"These arguments do not fit {name}: {problem}.")


@lru_cache(maxsize=1024)
def _misfit(function: Callable[..., Any], count: int, names: tuple[str, ...]) -> str | None:
    try:
        _signature(function).bind(*range(count), **dict.fromkeys(names))
    except TypeError as error:
        return str(error)
    return None


def as_dict(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    if POSITIONAL in kwargs:
        raise InvalidValue(f"{POSITIONAL!r} cannot be the name of an argument.")
    return {POSITIONAL: args, **kwargs} if args else kwargs


def write(args: Sequence[Any], kwargs: Mapping[str, Any], label: str = "the arguments") -> str:
    return codec.encode(as_dict(args, kwargs), label)


def read(encoded: str) -> Arguments:
    kwargs = codec.decode(encoded)
    return kwargs.pop(POSITIONAL, ()), kwargs


def key_from(
    key_function: Callable[..., object],
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> object:
    """The key is the same however a caller has spelled the arguments, or left out defaults."""
    bound = _signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    wanted = _signature(key_function).parameters.values()
    named = [p.name for p in wanted if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if named and all(name in bound.arguments for name in named):
        return key_function(**{name: bound.arguments[name] for name in named})
    return key_function(*bound.args, **bound.kwargs)
