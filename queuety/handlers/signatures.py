"""Whether a handler exists, and its parameters. Its module is not imported, as that runs it."""

import ast
import re
import sys
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from queuety.handlers import paths
from queuety.handlers.arguments import signature_of


def positional_names(path: str) -> list[str]:
    """Return the names that a job's positional arguments have, or none if they cannot be found."""
    with suppress(Exception):  # The module may be missing, or may have a syntax error.
        path = paths.renamed(path)
        if (function := paths.already_imported(path)) is None:
            return _names_in_source(path)
        signature = signature_of(getattr(function, "func", function))  # type: ignore[arg-type]
        parameters = signature.parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return names[1:] if getattr(function, "takes_context", False) else names
    return []


@lru_cache(maxsize=256)
def _names_in_source(path: str) -> list[str]:
    spec, name = _module_of(path)
    for node in reversed(ast.parse(spec.loader.get_source(spec.name)).body):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name:
            names = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
            decorators = " ".join(map(ast.unparse, node.decorator_list))
            return names[1:] if "takes_context=True" in decorators else names
    return []


def is_missing(path: str) -> bool:
    """Return True only if importing this path is sure to fail."""
    with suppress(Exception):  # A module may have no source.
        spec, name = _module_of(paths.renamed(path))
        if spec is None or spec.name in sys.modules:
            return not (spec and hasattr(sys.modules[spec.name], name))
        ways_to_define = rf"\b{re.escape(name)}\b|import \*|__getattr__"
        return not re.search(ways_to_define, spec.loader.get_source(spec.name))
    return False


def _module_of(path: str) -> tuple[Any, str]:
    """Return the spec of the last module that exists along a path, and the name that follows."""
    module, *names = path.split(".")
    spec: Any = find_spec(module)
    while spec and names[1:]:
        module, folders = f"{module}.{names[0]}", spec.submodule_search_locations or []
        known = getattr(sys.modules.get(module), "__spec__", None)
        if not (inner := known or PathFinder.find_spec(module, folders)):
            break
        spec, names = inner, names[1:]
    return spec, names[0]
