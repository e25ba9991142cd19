"""The arguments of a job function: checked against its signature, stored, and given to keys."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from queuety import codec
from queuety.exceptions import InvalidDefinition, InvalidValue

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
    known = {**bound.arguments, **kwargs}
    try:
        wanted = list(_signature(key_function).parameters.values())
    except ValueError:  # Such as `str`.
        return key_function(*bound.args)
    named = [p for p in wanted if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    required = [p.name for p in named if p.default is p.empty]
    if any(p.name in known for p in named) and all(name in known for name in required):
        return key_function(**{p.name: known[p.name] for p in named if p.name in known})
    if any(p.kind is p.VAR_POSITIONAL for p in wanted):
        return key_function(*bound.args, **bound.kwargs)
    if len(required) <= len(bound.args) and not any(name in known for name in required):
        return key_function(*bound.args[: len(required)])
    raise InvalidDefinition(
        f"The key function takes {', '.join(required)}, which are not the arguments of "
        f"{function.__name__}{_signature(function)}."
    )
