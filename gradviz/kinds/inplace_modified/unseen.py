"""Finds a write that was not traced, by matching the graph that survives with the source."""

import ast
import re
from collections.abc import Iterator

from gradviz import operators
from gradviz.analysis import naming
from gradviz.model.facts import BackwardNode, BackwardPass, Saved
from gradviz.model.operators import Trait
from gradviz.model.records import Document
from gradviz.operators import stem
from gradviz.source import names
from gradviz.source.search import applies, called, is_constant, keyword, parts, reads, receiver
from gradviz.source.syntax import Span, statements

_MADE_BY = re.compile(r"is output \d+ of (\w+?)(?:Backward\d*)?,")


def likely_step(saved: Saved, backward: BackwardPass, carried: bool) -> Span | None:
    """The step of the optimizer that holds a parameter."""
    optimizer = saved.leaf and saved.leaf.optimizer
    if not optimizer or not optimizer.name:
        return None
    calls = naming.calls_near("step", backward.site)
    word = names.last_word(optimizer.name)
    step = next((call for call in calls if names.last_word(receiver(call)) == word), None)
    # Within one iteration, only a step that comes before this backward can be to blame.
    later = (span for span in naming.spans_of(backward.site) if step and span.scope is step.scope)
    return step if carried or any(step and step.node.lineno < span.node.lineno for span in later) else None


def likely_writes(backward: BackwardPass, node: BackwardNode, saved: Saved) -> list[Span]:
    """The writes in the source that fit: each follows a call like the node's, on the same variable.

    The graph must also have a node for the write itself, where it would have left one.
    """
    is_result = saved.slot.startswith("result")
    users = {stem(each.name) for each in backward.nodes if node in each.children}
    made_by = _MADE_BY.search(backward.error or "")
    found = []
    for document in _latest(naming.documents_near(backward.site)):
        for write, target, family in _writes(document):
            earlier = _since_made(write, target)
            if is_result:
                fits = family in users and any(_calls(each, node) for each in earlier[:1])
            else:
                is_named = made_by is None or family == stem(made_by[1]) or target.text in saved.names
                fits = is_named and any(
                    reads(e, target.text) and _calls(e, node) for e in earlier[1:] or earlier
                )
            if fits:
                found.append(write)
    named = [each for each in found if (held := target_of(each)) and held.text in saved.names]
    return [each for each in named if each.document is named[0].document] or found


def _latest(nearby: list[Document]) -> list[Document]:
    """Of a cell that has run several times, only the last run counts."""
    return [*{each.cell_id or each.file or each.text: each for each in reversed(nearby)}.values()][::-1]


def _writes(document: Document) -> Iterator[tuple[Span, Span, str]]:
    """Each write, its variable, and the stem of the backward node that it leaves."""
    for statement in statements(document):
        node = statement.node
        simple = isinstance(node, ast.Assign | ast.Expr | ast.Return)
        for write in [statement, *(parts(statement) if simple else ())]:
            if (target := target_of(write)) is not None:
                is_whole = target.node is getattr(node, "target", None)
                yield write, target, _stem_of(write) if is_whole or write is not statement else stem("Assign")


def _stem_of(span: Span) -> str:
    sign = getattr(span.node, "op", None)
    return stem(type(sign).__name__ if sign else called(span))


def target_of(write: Span) -> Span | None:
    match write.node:
        case ast.AugAssign(target=target) | ast.Assign(targets=[ast.Subscript() as target]):
            return names.without_index(write.at(target))
        case ast.Call() if operators.operator(called(write)).in_place or is_constant(
            keyword(write, "inplace"), True
        ):
            return names.operand(write, 0)
    return None


def _since_made(write: Span, target: Span) -> list[Span]:
    """The statement that made the variable, and the simple ones from there to the write."""
    made, last = names.definition(target), write.statement.node.lineno
    first = made.node.lineno if made and made.scope is write.scope and made.node.lineno < last else 0
    within = statements(write.document, write.scope)
    simple = (each for each in within if isinstance(each.node, ast.Assign | ast.AugAssign | ast.Expr))
    return [each for each in simple if first <= each.node.lineno < last]


def _calls(statement: Span, node: BackwardNode) -> bool:
    """Whether a statement may have made this node. What a layer calls does not show in its name."""
    if stem(node.name) in map(_stem_of, parts(statement)):
        return True
    known = (Trait.VIEW, Trait.COPY, Trait.CAST, Trait.SUM, Trait.BOUNDED, Trait.EXPONENTIAL, Trait.ROOT)
    return any(called(part) and not applies(part, *known) for part in parts(statement))
