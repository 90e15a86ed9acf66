"""Tells what became of the parameters' gradients between two looks, without reading them."""

from collections.abc import Iterable, Set
from typing import Any
from weakref import ref

from torch import Tensor

from gradviz.capture.compat import api
from gradviz.capture.light.habits import is_trained
from gradviz.capture.measure.numbers import LARGE
from gradviz.capture.record import Leaves
from gradviz.model.records import Leaf

_Marks = dict[Leaf, tuple[ref[Tensor], int | None]]


class GradientMarks:
    """A gradient has changed if it is another tensor than before, or has another version.

    They `are_ordinary` unless one that was read since the last update is large or not finite.
    """

    def __init__(self, leaves: Leaves) -> None:
        self._leaves = leaves
        self.watched: list[Leaf] = []
        self._marks: _Marks = {}
        self._spent: set[Leaf] = set()
        self.are_ordinary = True

    def begin(self) -> None:
        self.watched = [leaf for leaf in self._leaves.all() if is_trained(leaf) and _is_leaf(leaf.alive())]
        self._spent.clear()
        self.compare()

    def note_norm(self, norm: float) -> None:
        self.are_ordinary &= norm <= LARGE

    def note_update(self, applied: Set[Leaf]) -> bool:
        """Returns whether any of these gradients was not seen to be cleared since it was last applied."""
        is_stale, self.are_ordinary = not self._spent.isdisjoint(applied), True
        self._spent.update(applied)
        return is_stale

    def note_all_cleared(self) -> None:
        self._spent.clear()

    def cleared(self) -> set[Leaf]:
        """The leaves whose gradients are gone or changed, just before a pass."""
        changed, gone = self.compare()
        gone.update(changed)
        self._spent -= gone
        return gone

    def watch(self, leaves: Iterable[Leaf]) -> None:
        self.watched = [*dict.fromkeys([*self.watched, *leaves])]

    def compare(self) -> tuple[dict[Leaf, Tensor], set[Leaf]]:
        """The gradients that are new or changed since the last look, and the leaves that have lost theirs."""
        old, marks, changed, version = self._marks, _Marks(), {}, api.version
        for leaf in self.watched:
            tensor: Any = leaf.alive()
            if tensor is not None and (gradient := tensor.grad) is not None:
                marks[leaf] = _, now = ref(gradient), version(gradient)
                if (mark := old.get(leaf)) is None or mark[0]() is not gradient or mark[1] != now:
                    changed[leaf] = gradient
        self._marks = marks
        return changed, old.keys() - marks.keys()


def _is_leaf(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_leaf
