"""Rewrites an in-place write so that it makes a new tensor."""

import ast
from collections.abc import Iterable

from gradviz import operators
from gradviz.analysis import lineage, naming, words
from gradviz.analysis.rewrites.locate import call_at, layer_constructions, own_call
from gradviz.analysis.rewrites.offer import changing, need, require, safe
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Site, Value
from gradviz.source import edits, names, uses
from gradviz.source.edits import Patch
from gradviz.source.search import applies, called, is_argument, is_constant, keyword, parts, reads
from gradviz.source.syntax import Span, statements

_TITLE = "Make a new tensor in place of the write"
_SIGNS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%",
    ast.FloorDiv: "//", ast.BitOr: "|", ast.BitAnd: "&", ast.BitXor: "^",
}  # fmt: skip


def for_writes(writes: Iterable[Value]) -> Fix:
    patch, readers = Patch(), list[Span]()
    for write in writes:
        if naming.in_library_module(write):
            _switch_off(write, patch)
            given = names.argument(write.site, 0) if _is_given_to_layer(write) else None
            readers += other_readers(given, write.site, is_rebound=False) if given else []
        else:
            span = call_at(write.site) if write.op is operators.OUTSIDE else own_call(write)
            readers += other_readers(_make_new(span, patch), write.site, _is_assigned(span))
    return judged(patch, _TITLE, readers)


def for_spans(writes: Iterable[Span]) -> Fix:
    """For writes that are known only from the syntax."""
    patch, readers = Patch(), list[Span]()
    for write in writes:
        readers += uses.other_readers(_make_new(write, patch), [], _is_assigned(write))
    return judged(patch, _TITLE, readers)


def other_readers(target: Span, site: Site, is_rebound: bool) -> list[Span]:
    return list(uses.other_readers(target, naming.spans_of(site)[1:], is_rebound))


def judged(patch: Patch, title: str, readers: list[Span]) -> Fix:
    """Whether those who share the tensor were meant to see the write is for the user to say."""
    if not readers:
        return safe(patch, title)
    named = words.listed_code(dict.fromkeys(each.text for each in readers))
    return changing(patch, title, f"The write then no longer shows in {named}, which may share this memory.")


def _is_given_to_layer(write: Value) -> bool:
    """Or else an earlier layer of the same call made the tensor, and no variable has it."""
    made = lineage.first_state(write.inputs[0] if write.inputs else write)
    return made.op is operators.OUTSIDE or not made.site.is_like(write.site)


def _switch_off(write: Value, patch: Patch) -> None:
    for call in layer_constructions(write):
        flags = [part for part in parts(call) if is_constant(part, True)]
        for flag in flags[-1:]:
            patch.replace(flag, "False")


def _is_assigned(write: Span) -> bool:
    """Whether the edit binds the written variable to the new tensor."""
    return isinstance(write.statement.node, ast.Expr) or isinstance(write.node, ast.AugAssign)


def _make_new(span: Span, patch: Patch) -> Span:
    """Returns what was written to."""
    node = span.node
    if isinstance(node, ast.AugAssign):
        target = span.at(node.target)
        require(type(node.op) in _SIGNS and _can_rebind(target))
        name = edits.source(target)
        patch.replace(span, f"{name} = {name} {_SIGNS[type(node.op)]} {edits.atom(span.at(node.value))}")
        return target
    target = keyword(span, "out") or need(names.operand(span, 0))
    if not (patch.drop_keyword(span, "inplace") or patch.drop_keyword(span, "out")):
        require(called(span).endswith("_") and not applies(span, Trait.CONSTANT, Trait.ONLY_IN_PLACE))
        patch.rename(span, called(span)[:-1])
    _keep_result(span, target, patch)
    return target


def _keep_result(call: Span, target: Span, patch: Patch) -> None:
    """A call that was made for its effect alone must now be assigned."""
    statement = call.statement.node
    if isinstance(statement, ast.Expr):
        require(statement.value is call.node and _can_rebind(target))
        patch.wrap(call, f"{edits.source(target)} = ", "")


def _can_rebind(target: Span) -> bool:
    """Assigning to `.data` or to an item would still write in place."""
    if isinstance(target.node, ast.Name):
        return is_read_again(target)
    attribute = operators.operator(getattr(target.node, "attr", ""))
    return isinstance(target.node, ast.Attribute) and not attribute.has(Trait.UNVERSIONED)


def is_read_again(target: Span) -> bool:
    """A variable that is not, such as an argument, was written for the sake of someone else."""
    statement, loop = target.statement, target.loop
    is_item = loop is not None and target.text in (each.text for each in names.targets(loop))
    within = statements(target.document, loop.node if loop and is_item else target.scope)
    later = (each for each in within if each.node.lineno > statement.node.lineno)
    is_global = isinstance(target.scope, ast.Module) and not is_item
    is_repeated = loop is not None and not is_item and not is_argument(target)
    return is_global or is_repeated or any(reads(each, target.text) for each in later)
