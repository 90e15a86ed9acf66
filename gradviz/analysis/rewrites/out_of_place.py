"""Rewrites an in-place write so that it makes a new tensor."""

import ast
from collections.abc import Iterable

from gradviz import operators
from gradviz.analysis import naming
from gradviz.analysis.rewrites.locate import call_at, layer_constructions, operand
from gradviz.analysis.rewrites.offer import require, safe
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Value
from gradviz.source import edits
from gradviz.source.edits import Patch
from gradviz.source.search import called, is_constant, keyword, parts
from gradviz.source.syntax import Span

_SIGNS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%",
    ast.FloorDiv: "//", ast.BitOr: "|", ast.BitAnd: "&", ast.BitXor: "^",
}  # fmt: skip


def for_writes(writes: Iterable[Value]) -> Fix:
    patch = Patch()
    for write in writes:
        _rewrite(write, patch)
    return safe(patch, "Make a new tensor in place of the write")


def _rewrite(write: Value, patch: Patch) -> None:
    if naming.in_library_module(write):
        for call in layer_constructions(write):
            flags = [part for part in parts(call) if is_constant(part, True)]
            for flag in flags[-1:]:
                patch.replace(flag, "False")
        return
    span = call_at(write.site)
    node = span.node
    if isinstance(node, ast.AugAssign):
        target = span.at(node.target)
        require(type(node.op) in _SIGNS and _is_variable(target))
        name = edits.source(target)
        patch.replace(span, f"{name} = {name} {_SIGNS[type(node.op)]} {edits.atom(span.at(node.value))}")
    elif keyword(span, "inplace"):
        patch.drop_keyword(span, "inplace")
        _keep_result(span, operand(write, 0), patch)
    elif (out := keyword(span, "out")) is not None:
        patch.drop_keyword(span, "out")
        _keep_result(span, out, patch)
    else:
        require(called(span).endswith("_") and not write.op.has(Trait.CONSTANT, Trait.ONLY_IN_PLACE))
        patch.rename(span, called(span)[:-1])
        _keep_result(span, operand(write, 0), patch)


def _keep_result(call: Span, target: Span, patch: Patch) -> None:
    """A call that was made for its effect alone must now be assigned."""
    statement = call.statement.node
    if isinstance(statement, ast.Expr):
        require(statement.value is call.node and _is_variable(target))
        patch.wrap(call, f"{edits.source(target)} = ", "")


def _is_variable(target: Span) -> bool:
    """Assigning to `.data` or to an item would still write in place."""
    attribute = operators.operator(getattr(target.node, "attr", ""))
    return isinstance(target.node, ast.Name | ast.Attribute) and not attribute.has(Trait.UNVERSIONED)
