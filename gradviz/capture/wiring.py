"""Tells from the records alone that a round built the same graph as an earlier one, which spares a walk."""

from gradviz.model.records import NO_NODE, Value
from gradviz.operators import OUTSIDE

Wiring = list[object]


def wiring_of(calls: list[Value], nodes: range) -> Wiring | None:
    """Each call that made nodes, how many, and to which nodes and leaves it joined them.

    Numbers count from the first node, so that rounds compare. None if any node was made out of sight.
    """
    wiring: Wiring = []
    start = reached = nodes.start
    for value in calls:
        if value.first_node == reached and value.op is not OUTSIDE:
            reached = value.last_node
            wiring += value.op, value.site, reached - start
            for source in value.inputs:
                if source.requires_grad:
                    wiring.append(source.leaf or source.first_node - start)
        elif value.first_node != NO_NODE:
            return None
    return wiring if reached == nodes.stop else None
