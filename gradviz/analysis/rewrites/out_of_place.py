"""Rewrites an in-place write so that it makes a new tensor."""

import ast

from gradviz import operators
from gradviz.analysis import naming
from gradviz.analysis.rewrites.locate import call_at, layer_constructions, operand
from gradviz.analysis.rewrites.offer import require
from gradviz.model.records import Value
from gradviz.source import edits
from gradviz.source.edits import Patch
from gradviz.source.search import called, keyword, parts
from gradviz.source.syntax import Span

_SIGNS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%",
    ast.FloorDiv: "//", ast.BitOr: "|", ast.BitAnd: "&", ast.BitXor: "^",
}  # fmt: skip
_NO_PURE_FORM = operators.CONSTANTS | {
    "copy",
    "fill",
    "fill_diagonal",
    "random",
    "exponential",
    "set",
    "resize",
}


def rewrite(write: Value, patch: Patch) -> None:
    if naming.in_library_module(write):
        for call in layer_constructions(write):
            flags = [
                part
                for part in parts(call)
                if isinstance(part.node, ast.Constant) and part.node.value is True
            ]
            for flag in flags[-1:]:
                patch.replace(flag, "False")
        return
    span = call_at(write.site)
    node = span.node
    if (
        isinstance(node, ast.AugAssign)
        and type(node.op) in _SIGNS
        and not isinstance(node.target, ast.Subscript)
    ):
        target = edits.source(span.at(node.target))
        require(not target.endswith(".data"))
        patch.replace(span, f"{target} = {target} {_SIGNS[type(node.op)]} {edits.atom(span.at(node.value))}")
    elif keyword(span, "inplace"):
        patch.drop_keyword(span, "inplace")
        _keep_result(span, operand(write, 0), patch)
    elif (out := keyword(span, "out")) is not None:
        patch.drop_keyword(span, "out")
        _keep_result(span, out, patch)
    else:
        require(
            called(span).endswith("_")
            and write.op.family not in _NO_PURE_FORM
            and "foreach" not in write.op.family
        )
        patch.rename(span, called(span)[:-1])
        _keep_result(span, operand(write, 0), patch)


def _keep_result(call: Span, target: Span, patch: Patch) -> None:
    """A call that was made for its effect alone must now be assigned."""
    statement = call.statement.node
    if isinstance(statement, ast.Expr):
        require(statement.value is call.node and isinstance(target.node, ast.Name | ast.Attribute))
        require(not target.text.endswith(".data"))
        patch.wrap(call, f"{edits.source(target)} = ", "")
