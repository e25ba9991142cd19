"""The arguments of a job function: checked against its signature, stored, and given to keys."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ContextDecorator
from functools import lru_cache, partial
from typing import Any, NamedTuple

from queuety import codec
from queuety.exceptions import InvalidDefinition, InvalidValue

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # By default this raises NameError if an annotation names a class that is not imported.
    signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature_of = inspect.signature

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

#: Arguments are stored as one dict, with the positional ones under this key.
POSITIONAL = "*args"

_signature = lru_cache(maxsize=1024)(signature_of)
#: The code of the wrapper that `transaction.atomic` and its like put around a function.
_PASSES_ARGUMENTS_ON = ContextDecorator()(lambda: None).__code__
_MAX_LAYERS = 100


def layers(function: Any) -> Iterator[Any]:
    """Yield a function, and then each function that its decorators have wrapped."""
    for _ in range(_MAX_LAYERS):
        yield function
        if (function := getattr(function, "__wrapped__", None)) is None:
            return


def check(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if problem := _misfit(function, len(args), tuple(kwargs)):
        name = f"{function.__name__}{_as_called(function)}"
        raise InvalidValue(f"These arguments do not fit {name}: {problem}.")


@lru_cache(maxsize=1024)
def _misfit(function: Callable[..., Any], count: int, names: tuple[str, ...]) -> str | None:
    try:
        _as_called(function).bind(*range(count), **dict.fromkeys(names))
    except TypeError as error:
        return str(error)
    return None


def _as_called(function: Any) -> inspect.Signature:
    """Return the outermost signature, because a decorator may supply arguments or take its own."""
    while getattr(function, "__code__", None) is _PASSES_ARGUMENTS_ON:
        function = function.__wrapped__
    return _signature(function, follow_wrapped=False)


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return _signature(function).parameters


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
    """Call a key function, so that the key does not depend on how the arguments were spelled."""
    call = _named(function, args, kwargs)
    known = call.known
    try:
        wanted = list(_signature(key_function).parameters.values())
    except ValueError:  # Built-in functions such as `str` have no signature.
        return key_function(*call.args)
    named = [p for p in wanted if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if unclear := [p.name for p in named if p.name in call.unclear]:
        raise InvalidValue(
            f"The key function needs {unclear[0]}, but a decorator changes the arguments of "
            f"{function.__name__}, so its position is not known. Pass {unclear[0]} by keyword."
        )
    required = [p.name for p in named if p.default is p.empty]
    if any(p.name in known for p in named) and all(name in known for name in required):
        return key_function(**{p.name: known[p.name] for p in named if p.name in known})
    if any(p.kind is p.VAR_POSITIONAL for p in wanted):
        return key_function(*call.args, **call.kwargs)
    if [p.kind for p in wanted] == [inspect.Parameter.VAR_KEYWORD]:
        return key_function(**known)
    if len(required) <= len(call.args) and not any(name in known for name in required):
        return key_function(*call.args[: len(required)])
    raise InvalidDefinition(
        f"The key function takes {', '.join(required)}, which are not the arguments of "
        f"{function.__name__}{_signature(function)}."
    )


class _NamedCall(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    #: The value of each parameter, of the function and of its decorator.
    known: Mapping[str, Any]
    #: The parameters that could have either of two positional arguments.
    unclear: Collection[str] = ()


def _named(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> _NamedCall:
    signature = _signature(function)
    taken, rest = _taken_by_decorator(function, args, kwargs)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError:
        if not hasattr(function, "__wrapped__"):
            raise
    else:
        bound.apply_defaults()
        return _NamedCall(bound.args, bound.kwargs, {**taken, **bound.arguments, **kwargs})
    # A decorator supplies or takes some arguments, which may be the first ones or the last ones.
    given, parameters = {**taken, **kwargs}, signature.parameters.values()
    free = [
        p
        for p in parameters
        if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.name not in given
    ]
    names = [p.name for p in free]
    supplied = max(0, sum(p.default is p.empty for p in free) - len(rest))
    has_room = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    surplus = 0 if has_room else max(0, len(rest) - len(free))
    if_last = dict(zip(names, rest, strict=False))
    if_first = dict(zip(names[supplied:], rest[surplus:], strict=False))
    unclear = {name for name in if_last if if_first.get(name, if_last[name]) is not if_last[name]}
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    return _NamedCall(args, kwargs, defaults | if_last | if_first | given, unclear)


def _taken_by_decorator(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], Sequence[Any]]:
    """Find the outermost wrapper with named parameters. Return their values, and its `*args`."""
    for wrapper in list(layers(function))[:-1]:
        try:
            bound = _signature(wrapper, follow_wrapped=False).bind(*args, **kwargs)
        except (TypeError, ValueError):
            break
        bound.apply_defaults()
        taken, rest = {}, ()
        for name, p in bound.signature.parameters.items():
            if p.kind is p.VAR_POSITIONAL:
                rest = bound.arguments[name]
            elif p.kind is not p.VAR_KEYWORD:
                taken[name] = bound.arguments[name]
        if taken:
            return taken, rest
    return {}, args
