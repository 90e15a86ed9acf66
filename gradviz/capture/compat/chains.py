"""Keeps torch from overflowing its stack when it frees a long graph that gradviz has looked at.

Torch frees a graph in a loop, but recurses at each node that Python has seen, and dies at about 60,000.
A node is *secured* by putting its edges in its `metadata`. Its children then die inside a Python
container, and Python unrolls that recursion itself. A node keeps its children alive anyway, so no
lifetime changes.

Whoever looks at a node must either walk all that lies below it and find it short, or secure it.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

SHORT = 2_000
"""So many nodes can be freed by recursion, even on a thread with a small stack."""
_KEY, _OWN_KEY = "gradviz", "gradviz edges"


def secure(roots: Iterable[Any]) -> None:
    """Secures these nodes and all below them. Each node is visited once in its life."""
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and _KEY not in (metadata := node.metadata):
            edges = metadata[_KEY] = node.next_functions
            for child, _ in edges:
                pending.append(child)


def edges_of(node: Any) -> Any:
    """For a walk that stops short. It secures this node alone, which breaks any run of those it has seen."""
    edges = node.metadata[_OWN_KEY] = node.next_functions
    return edges


def root_of(tensor: Tensor) -> Any:
    """The tensor's node, for a walk. A forbidden view raises when asked, and is left to do so later."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def grad_fn(tensor: Tensor) -> Any:
    """The tensor's node, for a look that goes no further."""
    node = root_of(tensor)
    if node is not None:
        secure((node,))
    return node
