"""A hand-written update that makes a new tensor, and so leaves the leaf as it was."""

import ast
import textwrap

from gradviz.analysis import lineage
from gradviz.analysis.rewrites.locate import call_at
from gradviz.analysis.rewrites.offer import changing, need, require
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Site, Value
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import called, calls_in, following, parts, reads, receiver, words_in
from gradviz.source.syntax import Span, statements


def is_by_rebinding(value: Value) -> bool:
    """Whether this is `p = p - lr * p.grad`, or the same with its result dropped."""
    if not value.op.has(Trait.ADDITION, Trait.SUBTRACTION) or value.op.in_place or len(value.inputs) != 2:
        return False
    if not lineage.is_from_gradient(value.inputs[1:], 8):
        return False
    old = names.argument(value.site, 0)
    dropped = old is not None and isinstance(old.statement.node, ast.Expr)
    return dropped or any(old and reads(old, new.text) for new in names.receivers(value.site))


def may_differentiate(statement: Span) -> bool:
    """Whether it may run a forward pass of its own for its gradient, which `no_grad` would cut."""
    for call in (part for part in parts(statement) if isinstance(part.node, ast.Call)):
        if called(call) == "grad":
            if any(
                isinstance(part.node, ast.Call | ast.BinOp) for each in call.arguments for part in parts(each)
            ):
                return True
        elif receiver(call) in ("", "self") and "grad" not in words_in(statement):
            return True
    return False


def in_place(site: Site) -> Fix:
    """Takes in the updates beside it. Each new tensor began without a gradient; the leaf must be cleared."""
    statement, patch = call_at(site).statement, Patch()
    require(_updated(statement))
    alike = (each for each in statement.block if each == statement or "grad" in words_in(each))
    updates = {each: name for each in alike if (name := _updated(each))}
    first, last = next(iter(updates)), next(reversed(updates))
    between = [first, *following(first)][: statement.block.index(last) - statement.block.index(first) + 1]
    decorators = map(statement.at, getattr(statement.scope, "decorator_list", ()))
    is_off = any("no_grad" in words_in(outer) for outer in (*statement.enclosing[1:], *decorators))
    require(is_off or (between == list(updates) and not any(map(may_differentiate, updates))))
    lines = [_augmented(each) if each in updates else edits.lines_of(each) for each in between]
    lines += [f"{name}.grad.zero_()\n" for each, name in updates.items() if _needs_clearing(each, name)]
    body = "".join(lines)
    if not is_off:
        body = f"with torch.no_grad():\n{textwrap.indent(body, edits.indent_unit(statement.document))}"
    patch.replace_lines(first, last, body)
    return changing(patch, "Update in place", "The parameter itself then changes.")


def _updated(statement: Span) -> str | None:
    """The `p` of `p = p - step`."""
    match statement.node:
        case ast.Assign([target], ast.BinOp(left, ast.Add() | ast.Sub())):
            name = statement.at(target).text
            return name if statement.at(left).text == name else None
    return None


def _augmented(statement: Span) -> str:
    value = need(statement.part("value"))
    sign = "-" if isinstance(getattr(value.node, "op", None), ast.Sub) else "+"
    update = f"{_updated(statement)} {sign}= {edits.source(need(value.part('right')))}"
    comment = statement.tree.lines[(statement.node.end_lineno or 1) - 1].encode()[
        statement.node.end_col_offset :
    ]
    return f"{update}{comment.decode()}\n"


def _needs_clearing(update: Span, name: str) -> bool:
    everything, gradient = statements(update.document), f"{name}.grad"
    zeroed = (names.operand(call, 0) for call in calls_in(everything, "zero_"))
    cleared = [*filter(None, zeroed), *(target for each in everything for target in names.targets(each))]
    is_cleared = calls_in(everything, "zero_grad") or any(each.text.startswith(gradient) for each in cleared)
    return not is_cleared and any(part.text == gradient for part in parts(update))
