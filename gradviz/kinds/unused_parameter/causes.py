"""Groups parameters that get no gradient by the attribute that holds them, and finds out why."""

import ast
import re
from collections.abc import Hashable, Iterable
from enum import Enum, auto
from typing import NamedTuple

from gradviz.analysis import lineage, naming
from gradviz.model.facts import BackwardPass
from gradviz.model.records import Document, Leaf, Value
from gradviz.source import liveness, names, packages
from gradviz.source.search import called
from gradviz.source.syntax import Span, location, parse

_PART = re.compile(r"\.?[^.[]+|\[.*?\]")


class Why(Enum):
    THROWN_AWAY = auto()
    NEVER_MENTIONED = auto()
    CUT = auto()
    UNKNOWN = auto()


class Unused(NamedTuple):
    """The `leaves` under `path`, which was `built` there. `end` is the last thing computed from them."""

    why: Why
    path: str
    leaves: list[Leaf]
    built: Span | None
    end: Value | None


def by_attribute(unused: Iterable[Leaf], used: Iterable[Leaf]) -> dict[str, list[Leaf]]:
    """Each under the shortest path that holds nothing that is used."""
    taken = {path for leaf in used for path in _paths(leaf)}
    groups: dict[str, list[Leaf]] = {}
    for leaf in unused:
        paths = _paths(leaf)
        groups.setdefault(next((path for path in paths if path not in taken), leaf.name or ""), []).append(
            leaf
        )
    groups.pop("", None)
    return groups


def _paths(leaf: Leaf) -> list[str]:
    return [(leaf.name or "")[: match.end()] for match in _PART.finditer(leaf.name or "")]


def explain(path: str, leaves: list[Leaf], backward: BackwardPass | None, nearby: list[Document]) -> Unused:
    word = names.last_word(path)
    bound = [each for each in names.bindings(word, nearby) if names.stored_as(word, each)]
    attributes = [each for each in bound if any("." in target.text for target in names.stored_as(word, each))]
    built = (attributes or bound)[0] if len(attributes or bound) == 1 else None
    cut, end = _ends(leaves, backward) if backward else (None, None)
    spans = naming.spans_of(end.site) if end and not packages.is_beneath(end.site) else []
    if cut is not None:
        return Unused(Why.CUT, path, leaves, built, cut)
    if spans and liveness.is_thrown_away(spans[0], spans[1:]):
        return Unused(Why.THROWN_AWAY, path, leaves, built, end)
    uses = (leaf.first_use[0] for leaf in leaves if leaf.first_use)
    is_idle = end is None and all(op.in_place or op.view for op in uses)  # those initialise it
    is_idle = is_idle and built in attributes and not path.endswith("]")
    why = Why.NEVER_MENTIONED if is_idle and not _is_mentioned(word, nearby) else Why.UNKNOWN
    return Unused(why, path, leaves, built, end)


def _ends(leaves: list[Leaf], backward: BackwardPass) -> tuple[Value | None, Value | None]:
    """Of the calls that follow from the leaves: the one that cuts them from the loss, and the last."""
    own, after = set(leaves), dict[Value, None]()
    for value in backward.recent:
        follows = any(source.leaf in own or source in after for source in value.inputs)
        if follows and not value.site.is_in_constructor:
            after[value] = None
    used = set(lineage.walk(backward.roots)) if after else set()
    cut = next((value for value in after if not value.requires_grad and value in used), None)
    return cut, next(reversed(after), None)


def _is_initialised(attribute: Span) -> bool:
    """Whether the statement only writes to it in place, as those of `nn.init` do."""
    statement = attribute.statement
    call = statement.part("value") if isinstance(statement.node, ast.Expr) else None
    if call is None or not called(call).endswith("_"):
        return False
    return any(each and each.contains(attribute) for each in (call.part("func"), *call.arguments[:1]))


def merged(found: Iterable[Unused]) -> list[Unused]:
    """The instances of one class have one fault between them."""
    by_line: dict[Hashable, Unused] = {}
    for each in found:
        line = location(each.end.site) if each.end and each.why is Why.THROWN_AWAY else each.built
        known = by_line.get(line)
        by_line[line] = known._replace(leaves=known.leaves + each.leaves) if known else each
    return list(by_line.values())


def _is_mentioned(word: str, nearby: list[Document]) -> bool:
    """Whether anything could call the attribute, or compute with it. Setting it up does not count."""
    for document in nearby:
        tree = parse(document.code)
        for node in tree.parents:
            if isinstance(node, ast.Constant) and node.value == word:
                return True
            if isinstance(node, ast.Attribute) and node.attr == word and isinstance(node.ctx, ast.Load):
                span = Span(document, tree, node)
                is_computing = span.owner is not None and span.function_name != "__init__"
                if (is_computing and not _is_initialised(span)) or span.parent.part("func") == span:
                    return True
    return False
