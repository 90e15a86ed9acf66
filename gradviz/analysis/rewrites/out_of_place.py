"""Rewrites an in-place write so that it makes a new tensor."""

import ast
from collections.abc import Iterable

from gradviz import operators
from gradviz.analysis import naming
from gradviz.analysis.rewrites.locate import call_at, layer_constructions, own_call
from gradviz.analysis.rewrites.offer import need, require, safe
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Value
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import applies, called, is_argument, is_constant, keyword, parts, reads
from gradviz.source.syntax import Span, statements

_TITLE = "Make a new tensor in place of the write"
_SIGNS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%",
    ast.FloorDiv: "//", ast.BitOr: "|", ast.BitAnd: "&", ast.BitXor: "^",
}  # fmt: skip


def for_writes(writes: Iterable[Value]) -> Fix:
    patch = Patch()
    for write in writes:
        _rewrite(write, patch)
    return safe(patch, _TITLE)


def for_spans(writes: Iterable[Span]) -> Fix:
    """For writes that are known only from the syntax."""
    patch = Patch()
    for write in writes:
        _make_new(write, patch)
    return safe(patch, _TITLE)


def _rewrite(write: Value, patch: Patch) -> None:
    if naming.in_library_module(write):
        for call in layer_constructions(write):
            flags = [part for part in parts(call) if is_constant(part, True)]
            for flag in flags[-1:]:
                patch.replace(flag, "False")
        return
    _make_new(call_at(write.site) if write.op is operators.OUTSIDE else own_call(write), patch)


def _make_new(span: Span, patch: Patch) -> None:
    node = span.node
    if isinstance(node, ast.AugAssign):
        target = span.at(node.target)
        require(type(node.op) in _SIGNS and _can_rebind(target))
        name = edits.source(target)
        patch.replace(span, f"{name} = {name} {_SIGNS[type(node.op)]} {edits.atom(span.at(node.value))}")
    elif keyword(span, "inplace"):
        patch.drop_keyword(span, "inplace")
        _keep_result(span, need(names.operand(span, 0)), patch)
    elif (out := keyword(span, "out")) is not None:
        patch.drop_keyword(span, "out")
        _keep_result(span, out, patch)
    else:
        require(called(span).endswith("_") and not applies(span, Trait.CONSTANT, Trait.ONLY_IN_PLACE))
        patch.rename(span, called(span)[:-1])
        _keep_result(span, need(names.operand(span, 0)), patch)


def _keep_result(call: Span, target: Span, patch: Patch) -> None:
    """A call that was made for its effect alone must now be assigned."""
    statement = call.statement.node
    if isinstance(statement, ast.Expr):
        require(statement.value is call.node and _can_rebind(target))
        patch.wrap(call, f"{edits.source(target)} = ", "")


def _can_rebind(target: Span) -> bool:
    """Assigning to `.data` or to an item would still write in place.

    A variable that is not read again, such as an argument, was written for the sake of someone else.
    """
    if isinstance(target.node, ast.Name):
        statement, loop = target.statement, target.loop
        is_item = loop is not None and target.text in (each.text for each in names.targets(loop))
        within = statements(target.document, loop.node if loop and is_item else target.scope)
        later = (each for each in within if each.node.lineno > statement.node.lineno)
        is_global = isinstance(target.scope, ast.Module) and not is_item
        is_repeated = loop is not None and not is_item and not is_argument(target)
        return is_global or is_repeated or any(reads(each, target.text) for each in later)
    attribute = operators.operator(getattr(target.node, "attr", ""))
    return isinstance(target.node, ast.Attribute) and not attribute.has(Trait.UNVERSIONED)
