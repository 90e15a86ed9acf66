"""Finds a cell that would resume from a file that the faulty training saved."""

import ast
from collections.abc import Iterable, Iterator

_SAVES = ("torch.save", "save_file")
_LOADS = ("torch.load", "load_file")


def saved_by(code: Iterable[ast.AST]) -> list[ast.expr]:
    return [path for is_save, path in _uses_of_files(code) if is_save]


def resumed_by(code: Iterable[ast.AST], saved: list[ast.expr]) -> ast.expr | None:
    """The path that it loads before it saves anything, if that may be one of those `saved`."""
    for is_save, path in _uses_of_files(code):
        if is_save:
            break
        if any(_may_be_same(path, each) for each in saved):
            return path
    return None


def is_same(one: ast.expr, other: ast.expr) -> bool:
    return ast.dump(one) == ast.dump(other)


def _may_be_same(one: ast.expr, other: ast.expr) -> bool:
    return is_same(one, other) or not (isinstance(one, ast.Constant) and isinstance(other, ast.Constant))


def _uses_of_files(code: Iterable[ast.AST]) -> Iterator[tuple[bool, ast.expr]]:
    for top in code:
        calls = (node for node in ast.walk(top) if isinstance(node, ast.Call))
        for call in sorted(calls, key=lambda call: call.lineno):
            function = ast.unparse(call.func)
            if function.endswith(_SAVES + _LOADS):
                is_save = function.endswith(_SAVES)
                yield from ((is_save, path) for path in call.args[is_save:][:1])
