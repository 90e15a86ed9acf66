"""Gives the nodes of a live graph the calls that made the same graph in a step that was traced in full."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gradviz.capture.record import Leaves, Node, Walk
from gradviz.model.facts import BackwardNode, BackwardPass
from gradviz.model.records import Value

MAX_COMPARISONS = 400_000


@dataclass(slots=True)
class Match:
    """A node has several `calls` if different lines have been seen to make this same graph."""

    precedent: BackwardPass | None = None
    calls: dict[Node, list[Value]] = field(default_factory=dict)

    def call_of(self, node: Node) -> Value | None:
        calls = self.calls.get(node)
        return calls[0] if calls else None

    def calls_of(self, nodes: Iterable[Node]) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(call for node in nodes for call in self.calls.get(node, ())))


def match(root: Node, walk: Walk, precedents: Iterable[BackwardPass], leaves: Leaves, is_loss: bool) -> Match:
    """All that lies below the root has to agree, since one more operation would pass for its neighbour.

    Unless the root `is_loss`, it may be any node of a precedent.
    """
    found, comparison = Match(), _Comparison(walk, leaves)
    for precedent in () if walk.is_partial else reversed([*precedents]):
        tops = precedent.nodes[:1] if is_loss else precedent.nodes
        for pairs in filter(None, (comparison.pairs(root, top) for top in tops)):
            found.precedent = found.precedent or precedent
            for node, twin in pairs.items():
                calls = found.calls.setdefault(node, [])
                if twin.value and not twin.leaf and all(each.site is not twin.value.site for each in calls):
                    calls.append(twin.value)
    return Match() if comparison.left <= 0 else found


class _Comparison:
    def __init__(self, walk: Walk, leaves: Leaves) -> None:
        self._walk, self._leaves = walk, leaves
        self.left = MAX_COMPARISONS

    def pairs(self, root: Node, top: BackwardNode) -> dict[Node, BackwardNode] | None:
        pairs: dict[Node, BackwardNode] = {}
        pending: list[tuple[Node, BackwardNode | None]] = [(root, top)]
        while pending and self.left > 0:
            self.left -= 1
            node, twin = pending.pop()
            if node is None or twin is None or node in pairs:
                if pairs.get(node) is not twin or (node is None) != (twin is None):
                    return None
            elif self._is_like(node, twin):
                pairs[node] = twin
                pending += zip((child for child, _ in node.next_functions), twin.children, strict=True)
            else:
                return None
        return pairs if len({*pairs.values()}) == len(pairs) else None

    def _is_like(self, node: Node, twin: BackwardNode) -> bool:
        if type(node).__name__ != twin.name or len(node.next_functions) != len(twin.children):
            return False
        if twin.leaf is None or not twin.leaf.is_parameter:
            return True
        return self._leaves.behind(self._walk.leaves[node]) is twin.leaf
