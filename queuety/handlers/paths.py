"""Users' code, named by dotted paths so that another process can find it."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction

from queuety import undocumented
from queuety.conf import settings
from queuety.db import database
from queuety.exceptions import HandlerNotFound, InvalidDefinition
from queuety.handlers.arguments import signature_of
from queuety.text import brief

#: A function `f(state)`, a class with `handle(self, state)`, or a dotted path to either.
Handler = Callable[..., Any] | str

H = TypeVar("H", bound=Callable[..., Any])

MAX_PATH_LENGTH = 1000

#: What a test runs in the place of some handlers, by their paths.
stand_ins: dict[str, Callable[..., Any]] = {}

#: True while a simulator runs every job in this process.
is_simulated = False

#: The handler of the jobs that send Django signals. Rows hold this path, so it cannot change.
SEND_SIGNALS = "queuety.workflows.notices.send_signals"

_DECLARED = "_queuety_options"


def declare(handler: H, options: dict[str, Any]) -> H:
    check_options_suit(handler, options)
    setattr(handler, _DECLARED, declared_options(handler) | options)
    return handler


def declared_options(handler: object) -> dict[str, Any]:
    return getattr(handler, _DECLARED, {})


def path_of(handler: object, parameters: Sequence[str] | None) -> str:
    """Return a handler's path, or refuse it if a worker could not call it. Import nothing."""
    if isinstance(handler, str):
        is_dotted = "." in handler and all(map(str.isidentifier, handler.split(".")))
        if not is_dotted or len(handler) > MAX_PATH_LENGTH:
            raise InvalidDefinition(
                f"{brief(handler)} is not a dotted path. Write it as 'package.module.handler'."
            )
        return handler
    name = getattr(handler, "__qualname__", None)
    if name is None or not callable(handler) or inspect.ismethod(handler):
        raise InvalidDefinition(
            f"{brief(handler)} cannot be a handler. Pass a module-level function, or a class "
            "(not an instance) with a handle(self, state) method. Put arguments in the state."
        )
    path = f"{handler.__module__}.{name}"
    if "<" in name:
        kind = "A lambda" if name.endswith("<lambda>") else f"{name}, defined inside a function,"
        raise InvalidDefinition(
            f"{kind} cannot be a handler, because a worker could not import it. "
            "Define a module-level function or class, and put what it needs in the state."
        )
    if defined_at(handler.__module__, name) is not handler:
        raise InvalidDefinition(
            f"A worker would not find this handler at {path}. Define it at module level under "
            "that name, with any decorators on the definition."
        )
    check_shape(handler, path, parameters)
    return path


def defined_at(module: str, name: str) -> object:
    """Return what has this qualified name in a module that is already imported, or None."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def path_of_wrapper(
    path: str, modules: Iterable[str], is_wrapper: Callable[[Any], bool], *, is_shadowed: bool
) -> str | None:
    """Return the path of a job or a task whose function is not the one at its own `path`.

    After `safe = job(decorator(f))`, the function's path leads to `f`, which must not run without
    its decorator. A worker then has to find `safe`, so one of the `modules` must have such a name.
    Without one, raise if another function is at the path (`is_shadowed`), or else return None.
    """
    for module in modules:
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if is_wrapper(value):
                return f"{module}.{name}"
    if is_shadowed:
        raise InvalidDefinition(
            f"A worker would find another function at {path}. Put the decorators on the "
            "definition, under @queuety.job or @task, or give the job its own name at module level."
        )
    return None


def check_importable(path: str) -> None:
    """Refuse a path into a script, or into any other module that only this process has.

    Such a path is accepted if no other process can claim the job, as in a test.
    """
    module = path.rpartition(".")[0]
    while module and module not in sys.modules:
        module = module.rpartition(".")[0]
    if not module or _can_be_imported(module):
        return
    db = database()
    blocks = undocumented.atomic_blocks(db.connection)
    never_commits = any(map(undocumented.is_test_transaction, blocks))
    if not (is_simulated or never_commits or db.is_private) or "<" in module:
        raise InvalidDefinition(cannot_import(path))


def cannot_import(path: str) -> str:
    return (
        f"A worker could not import {path}. Define it at the top level of a module, such as an "
        "app's jobs.py, and not in a script or a shell. Then import it from there."
    )


@cache
def _can_be_imported(module: str) -> bool:
    """Return whether a process that did not have this module yet would find it."""
    if module in ("__main__", "__mp_main__"):
        return False
    package = module.rpartition(".")[0]
    folders = getattr(sys.modules.get(package), "__path__", None)
    if package and (folders is None or not _can_be_imported(package)):
        return False
    finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
    return any(finder.find_spec(module, folders) for finder in finders)


def check_shape(handler: object, path: str, parameters: Sequence[str] | None) -> None:
    """Refuse a handler that cannot take these parameters. With None, any parameters will do."""
    if not callable(handler):
        raise InvalidDefinition(f"{path} is not a function or a class, so it cannot be a handler.")
    if parameters is None:
        return
    listed = ", ".join(parameters)
    if not isinstance(handler, type):
        _check_accepts(handler, parameters, f"{path} must take the arguments ({listed}).")
        return
    if not callable(handle := getattr(handler, "handle", None)):
        raise InvalidDefinition(
            f"{path} cannot be a handler. Give it a handle(self, {listed}) method."
        )
    _check_accepts(handler, [], f"{path} is created with no arguments, so it must not need any.")
    unbound = inspect.isfunction(inspect.getattr_static(handler, "handle"))
    arguments = ["self", *parameters] if unbound else parameters
    _check_accepts(handle, arguments, f"{path}.handle must be handle(self, {listed}).")


def _check_accepts(function: Callable[..., Any], arguments: Sequence[str], problem: str) -> None:
    try:
        signature_of(function, follow_wrapped=False).bind(*arguments)
    except TypeError:
        raise InvalidDefinition(problem) from None
    except ValueError:
        pass  # Written in C, with no signature to check.


def check_options_suit(handler: object, options: Mapping[str, Any]) -> None:
    pausing = (iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if options.get("atomic") and any(test(_body(handler)) for test in pausing):
        raise InvalidDefinition(
            f"atomic=True is refused on {getattr(handler, '__qualname__', handler)}: an async or "
            "generator handler cannot run inside a transaction. Make it a plain function."
        )


def is_async(handler: object) -> bool:
    return iscoroutinefunction(body := _body(handler)) or inspect.isasyncgenfunction(body)


def _body(handler: object) -> Any:
    return getattr(handler, "handle", None) if isinstance(handler, type) else handler


def find(path: str) -> Callable[..., Any]:
    """Import a handler. It is looked up afresh each time, so a test may patch it."""
    current = renamed(path) if settings().renamed else path
    module, _, name = current.rpartition(".")
    handler: Any = getattr(sys.modules.get(module), name, None)
    if handler is None or undocumented.is_being_imported(module):
        if path == SEND_SIGNALS:
            current = "queuety.engine.notifications.send_signals"
        try:
            handler = pkgutil.resolve_name(current)
        except Exception as error:
            raise HandlerNotFound(
                f"Cannot import the handler {current} ({type(error).__name__}: {error}). "
                "If it has moved, add it to QUEUETY['RENAMED']."
            ) from error
    return cast(Callable[..., Any], handler)


def renamed(path: str) -> str:
    """Apply QUEUETY["RENAMED"] to a path. The entry that matches most of it wins.

    The result is renamed in its turn, since code may have moved twice. No entry applies twice.
    """
    entries = dict(settings().renamed)
    while matches := [old for old in entries if f"{path}.".startswith(f"{old}.")]:
        old = max(matches, key=len)
        new = entries.pop(old)
        # After "shop" has become "shop.core", a path that is in "shop.core" has moved already.
        if not (new.startswith(f"{old}.") and f"{path}.".startswith(f"{new}.")):
            path = new + path.removeprefix(old)
    return path


def already_imported(path: str) -> object:
    """Return the handler at a path if this process has it without importing anything, or None."""
    module, _, name = path.rpartition(".")
    return vars(sys.modules[module]).get(name) if module in sys.modules else None
