"""Detaches what a statement stores, in the form in which its holder was seen to have it."""

import ast
from collections.abc import Iterator

from gradviz.analysis import naming
from gradviz.analysis.rewrites.locate import argument
from gradviz.analysis.rewrites.offer import need, require
from gradviz.model.records import FIXED, MIXED, Holding, Value
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import called
from gradviz.source.syntax import Span

MAX_NESTING = 16
Nesting = tuple[str, ...]


def detached(name: str, nesting: Nesting) -> str:
    """Code for a tensor or a collection without its graphs."""
    require(len(nesting) <= MAX_NESTING)
    if not nesting:
        return f"{name}.detach()"
    if nesting == (MIXED,):
        return f"{name}.detach() if torch.is_tensor({name}) else {name}"
    depth = len(nesting) - (nesting[-1] == MIXED)
    item = "part" if depth == 1 else "parts" if depth == 2 else "group"
    inner = detached(item, nesting[1:])
    forms = {
        "tuple": f"tuple({inner} for {item} in {name})",
        "list": f"[{inner} for {item} in {name}]",
        "dict": f"{{key: {inner} for key, {item} in {name}.items()}}",
    }
    if not name.endswith(")"):
        forms["deque"] = f"type({name})({forms['list']}, {name}.maxlen)"
    return need(forms.get(nesting[0]))


def detach(item: Span, nesting: Nesting, patch: Patch) -> None:
    if nesting:
        patch.replace(item, detached(edits.atom(item), nesting))
    else:
        patch.append(item, ".detach()")


def item_of(
    statement: Span, kept: Value, holding: Holding, is_sure: bool = True
) -> tuple[Span, Nesting] | None:
    """The narrowest stored expression that has the tensor in it, and the collections between the two.

    Unless it `is_sure` that the statement stores this tensor, the expression has to name it.
    """
    target = names.stored_as(holding.name, statement)[0]
    levels = tuple(kind for kind in holding.nesting if kind not in (MIXED, FIXED))
    skipped = _indices(target.text) - _indices(holding.name)
    if isinstance(statement.node, ast.Expr | ast.Call):
        call = statement.part("value") or statement
        stored = argument(call, len(call.arguments) - 1)
        skipped += called(call) not in ("extend", "update")
    else:
        require(isinstance(statement.node, ast.Assign | ast.AugAssign | ast.AnnAssign))
        stored = need(statement.part("value"))
        if len(names.targets(statement)) > 1:
            stored = need(
                next((each for each in _items(stored) if names.assigned_to(each) == [target]), None)
            )
    found = dict(_within(stored, ("dict",) * -skipped + levels[max(skipped, 0) :]))
    made, own, known = naming.spans_of(kept.site), naming.name_of(kept), naming.assigned_at(kept.site)
    claims = [each for each in found if each in made or each.text == own]
    claims = claims or [each for each in found if each.text in known - {target.text}]
    claims = claims or [each for each in found if is_sure and each == stored]
    if len(claims) != 1:
        return None
    left = found[claims[0]]
    return claims[0], (*left, MIXED) if left and (levels != holding.nesting or skipped < 0) else left


def _indices(name: str) -> int:
    return name.rpartition(".")[2].count("[")


def _within(span: Span, nesting: Nesting) -> Iterator[tuple[Span, Nesting]]:
    if nesting and isinstance(span.node, ast.BinOp):  # lists that are joined
        for side in (span.node.left, span.node.right):
            yield from _within(span.at(side), nesting)
    elif nesting and (items := _items(span)):
        for item in items:
            yield from _within(item, nesting[1:])
    elif not isinstance(span.node, ast.Starred):
        yield span, nesting


def _items(span: Span) -> list[Span]:
    """What a collection or a record is written out with."""
    match span.node:
        case ast.Tuple(items) | ast.List(items) | ast.Dict(values=items):
            return [*map(span.at, items)]
        case ast.ListComp(item) | ast.DictComp(value=item):
            return [span.at(item)]
        case ast.Call(args=items, keywords=named) if called(span)[:1].isupper() or called(span) == "dict":
            return [*map(span.at, (*items, *(each.value for each in named)))]
    return []
