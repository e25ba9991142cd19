"""The names of a handler's parameters. Its module is not imported, since that would run it."""

import ast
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
    *modules, name = path.split(".")
    spec: Any = find_spec(modules[0])
    for depth in range(2, len(modules) + 1):
        module = ".".join(modules[:depth])
        known = getattr(sys.modules.get(module), "__spec__", None)
        spec = known or PathFinder.find_spec(module, spec.submodule_search_locations)
    for node in reversed(ast.parse(spec.loader.get_source(spec.name)).body):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name:
            names = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
            decorators = " ".join(map(ast.unparse, node.decorator_list))
            return names[1:] if "takes_context=True" in decorators else names
    return []
