"""Digests of the source of installed functions and classes. They are of its text, so any Python gives the same."""

import ast
import hashlib
import inspect
import pkgutil
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@cache
def _parsed(module):
    package, *rest = module.split(".")
    path = Path(find_spec(package).origin).parent.joinpath(*rest)
    file = next((one for one in (path / "__init__.py", path.with_suffix(".py")) if one.is_file()), None)
    text = file.read_text() if file else ""
    return text.split("\n"), ast.parse(text)


def _bindings(scope, name):
    """Every statement that defines the name, under whichever condition."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield from [node] * (node.name == name)
        elif isinstance(node, ast.Assign):
            yield from [node] * (name in map(ast.unparse, node.targets))
        elif not isinstance(node, ast.expr):
            yield from _bindings(node, name)


def _nodes(place):
    module, _, qualified = place.partition(":")
    nodes = [_parsed(module)[1]]
    for name in qualified.split("."):
        nodes = [found for node in nodes for found in _bindings(node, name)]
    return nodes


def place_of(dotted):
    """ "module:name" where it is defined. What is inherited or exported from elsewhere has to be imported."""
    words = dotted.split(".")
    places = (f"{'.'.join(words[:cut])}:{'.'.join(words[cut:])}" for cut in range(len(words) - 1, 0, -1))
    if place := next(filter(_nodes, places), None):
        return place
    found = inspect.unwrap(pkgutil.resolve_name(dotted))
    place = f"{found.__module__}:{found.__qualname__}"
    if not _nodes(place):
        raise LookupError(f"The source of {dotted} is not at {place}.")
    return place


def _line_numbers(node):
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return set(range(first - 1, node.end_lineno))


def digests(place):
    """A class has one for each method, and one for the rest of it. Empty if there is nothing at that place."""
    parts = defaultdict(set)
    for node in _nodes(place):
        parts[place] |= _line_numbers(node)
        for method in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(method, _FUNCTIONS):
                parts[f"{place}.{method.name}"] |= _line_numbers(method)
                parts[place] -= _line_numbers(method)
    lines = _parsed(place.partition(":")[0])[0]

    def digest(numbers):
        code = (lines[number] for number in sorted(numbers) if lines[number].strip()[:1] not in ("", "#"))
        return hashlib.sha256("\n".join(code).encode()).hexdigest()[:12]

    return {name: digest(numbers) for name, numbers in parts.items()}
