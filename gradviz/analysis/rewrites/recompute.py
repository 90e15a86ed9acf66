"""Edits that make a tensor anew in every step, in place of computing it once and keeping it."""

import ast

from gradviz import operators
from gradviz.analysis import lineage, naming
from gradviz.analysis.carriers import Carrier
from gradviz.analysis.rewrites.offer import need, require
from gradviz.model.facts import BackwardPass
from gradviz.model.operators import Trait
from gradviz.model.records import NO_NODE
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import calls_in, following, involves, parts, reads, words_in
from gradviz.source.syntax import Span, statements


def in_every_step(carrier: Carrier, backward: BackwardPass, patch: Patch) -> None:
    if any(_forget_memo(span, patch) for span in naming.spans_of(carrier.value.site)):
        return
    require(carrier.spans and isinstance(carrier.spans[0].statement.node, ast.Assign))
    if isinstance(carrier.spans[0].node, ast.Name):
        _move_down(carrier, backward, patch)
    else:
        _inline(carrier.spans[0], patch)


def _forget_memo(span: Span, patch: Patch) -> bool:
    """Removes a caching decorator, or an `if` that runs a call only the first time."""
    decorators = span.scope.decorator_list if isinstance(span.scope, ast.FunctionDef) else []
    for decorator in map(span.at, decorators):
        if "cached_property" in words_in(decorator):
            patch.replace(decorator, "property")
            return True
        if any("cache" in word for word in words_in(decorator)):
            patch.delete_line(decorator)
            return True
    guard = span.statement.parent
    stored = {names.last_word(target.text) for target in names.targets(span.statement)}
    if (
        not isinstance(guard.node, ast.If)
        or guard.node.orelse
        or stored.isdisjoint(_keys(guard.at(guard.node.test)))
    ):
        return False
    patch.replace_lines(guard, guard, "".join(edits.lines_of(guard.at(each)) for each in guard.node.body))
    return True


def _keys(test: Span) -> set[str]:
    """The names in a test, with those that it spells as strings, as for `hasattr`."""
    constants = (part.node for part in parts(test) if isinstance(part.node, ast.Constant))
    return words_in(test) | {str(each.value) for each in constants}


def _move_down(carrier: Carrier, backward: BackwardPass, patch: Patch) -> None:
    """Moves the statements that made a carrier, from the first with a graph, into what runs every step."""
    name, made = carrier.spans[0].text, carrier.spans[0].statement
    uses = (
        span
        for site in (backward.site, *(user.site for user in carrier.users))
        for span in naming.spans_of(site)
    )
    top = need(next(filter(None, (_repeated_body(use, made) for use in uses)), None))
    apart, header = top.document is not made.document, top.parent.part("iter")
    early = [each for each in following(made) if apart or (each.node.end_lineno or 0) < top.node.lineno]
    early = [each for each in early if not isinstance(each.node, ast.FunctionDef | ast.ClassDef)]
    require(not any(reads(each, name) for each in (*early, header) if each))
    moved, block = {made}, set(made.block)
    for value in lineage.ancestors([carrier.value], lambda value: value.first_node != NO_NODE):
        if value.first_node != NO_NODE and value.op is not operators.OUTSIDE:
            spans = naming.spans_of(value.site)
            moved.update(span.statement for span in spans if span.statement in block)
    ordered = sorted(moved, key=lambda statement: statement.node.lineno)
    for statement in ordered:
        makes_leaf = calls_in([statement], "Parameter") or involves(statement, Trait.FLAG_ONLY)
        require(isinstance(statement.node, ast.Assign) and not makes_leaf)
        require(not involves(statement, Trait.RANDOM) and not _has_other_inputs(statement, moved, top))
        patch.delete(statement)
    patch.insert_before(top, "".join(map(edits.lines_of, ordered)))


def _has_other_inputs(statement: Span, moved: set[Span], top: Span) -> bool:
    """Whether a variable that it reads is bound anew further on, up to the end of what it moves into."""
    read = {part.text for part in parts(need(statement.part("value")))}
    own = statement.document is top.document
    later = [each for each in statements(statement.document) if each.node.lineno > statement.node.lineno]
    later += [] if own else statements(top.document)
    end = top.enclosing[-1].node.end_lineno or 0
    until = (each for each in later if each.document is not top.document or each.node.lineno <= end)
    beside = (each for each in until if each not in moved and each.scope in (statement.scope, top.scope))
    rebinding = (each for each in beside if not isinstance(each.node, ast.AugAssign))
    return any(target.text in read for each in rebinding for target in names.targets(each))


def _repeated_body(use: Span, made: Span) -> Span | None:
    """The first statement of the innermost loop or closure around a use, if that lies below `made`."""
    for node in use.ancestors():
        if isinstance(node, ast.FunctionDef) and node.args.args:
            continue
        if isinstance(node, ast.For | ast.While | ast.FunctionDef):
            outer = use.at(node)
            in_earlier_cell = isinstance(made.scope, ast.Module) and made.document is not use.document
            visible = made.scope in outer.ancestors() or in_earlier_cell
            return use.at(node.body[0]) if visible and not outer.contains(made) else None
    return None


def _inline(target: Span, patch: Patch) -> None:
    """Replaces the uses of an attribute by the expression that its constructor assigned."""
    owner = target.at(need(target.owner))
    value, uses = need(target.statement.part("value")), reads(owner, target.text)
    variables = {part.text for part in parts(value) if isinstance(part.node, ast.Name)}
    require(uses and target.text.startswith("self.") and variables <= {"self", "torch", "F", "math"})
    word = names.last_word(target.text)
    outside = (each for each in statements(target.document) if not owner.contains(each))
    if not any(getattr(part.node, "attr", "") == word for each in outside for part in parts(each)):
        patch.delete(target.statement)
    for use in uses:
        patch.replace(use, edits.atom(value))
