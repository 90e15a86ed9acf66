"""Reloads edited modules, where that gives what a new kernel would."""

import ast
import importlib.util
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType

from gradviz.source import documents
from gradviz.source.syntax import Function, try_parse

_DECLARATIONS = (Function, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign, ast.Pass)


class Unsound(Exception):
    """Only a restart will do; the message says why."""


def to_reload(files: Iterable[Path]) -> dict[str, str]:
    """The names and files of these modules, then of the user's others that took definitions from them."""
    own = {
        name: module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and name != "__main__"
        if isinstance(file := vars(module).get("__file__"), str) and not documents.is_library(file)
    }
    found: list[str] = []
    for path in files:
        names = [name for name, module in own.items() if Path(vars(module)["__file__"]).resolve() == path]
        if not names:
            raise Unsound(f"`{path.name}` was not imported as a module, so it cannot be reloaded.")
        found += names
    for name in found:
        found += [other for other in own if other not in found and _takes_from(own[other], name)]
    for name in found:
        tree = try_parse(documents.read(vars(own[name])["__file__"]).code)
        if tree is None or not all(map(_only_declares, tree.body)):
            raise Unsound(f"Importing `{name}` does more than define things, and a reload would do it again.")
    return {name: vars(own[name])["__file__"] for name in found}


def reload(names: Iterable[str]) -> None:
    for name in names:
        # The cache goes by the second and the size, which a quick edit can leave as they were.
        with suppress(OSError):
            Path(importlib.util.cache_from_source(vars(sys.modules[name])["__file__"])).unlink()
        importlib.reload(sys.modules[name])


def _takes_from(module: ModuleType, name: str) -> bool:
    for item in list(vars(module).values()):
        kinds = item.__mro__ if issubclass(type(item), type) else type(item).__mro__
        if name in (each.__module__ for each in ([item] if type(item) is FunctionType else kinds)):
            return True
    return False


def _only_declares(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(test=ast.Compare(left=ast.Name("__name__"))) | ast.Expr(value=ast.Constant()):
            return True
        case ast.If() | ast.Try():
            inner = (each for each in ast.walk(statement) if isinstance(each, ast.stmt))
            return all(isinstance(each, (*_DECLARATIONS, ast.If, ast.Try, ast.Return)) for each in inner)
        case ast.Expr(value=ast.Call(func=function)):
            return "seed" in ast.unparse(function)
    return isinstance(statement, _DECLARATIONS)
