"""Records what a backward pass finds in each leaf's `.grad`, and what it leaves there."""

from collections.abc import Callable

import torch

from gradviz.capture.replay.slots import Slots
from gradviz.capture.replay.tape import Op, Pass


def record(op: Op, slots: Slots) -> Callable[[], None]:
    """What it returns is to be called after the pass."""
    leaves = slots.leaves()
    before = [None if leaf.grad is None else slots.read(leaf.grad) for leaf, _ in leaves]
    op.backward = made = Pass([slot for _, slot in leaves], before)
    op.reads += filter(None, before)

    def close() -> None:
        found = [leaf.grad for leaf, _ in leaves]
        made.after = [None if each is None else slots.add(each) for each in found]
        made.norms = {
            slot: torch.linalg.vector_norm(each.detach())
            for slot, each in zip(made.leaves, found, strict=True)
            if each is not None and not each.is_sparse
        }

    return close
