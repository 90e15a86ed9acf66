"""The records of the tensors that collect gradients."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gradviz.capture.compat import shards
from gradviz.model.records import Leaf, ModuleRecord


class Leaves:
    """`order` gives a number that rises as the trace goes on."""

    def __init__(self, order: Callable[[], int]) -> None:
        self._order = order
        self._by_id: dict[int, Leaf] = {}
        self._gathered: dict[int, tuple[weakref.ref[Tensor], Leaf]] = {}
        self._buffers: dict[int, weakref.ref[Tensor]] = {}

    def all(self) -> list[Leaf]:
        return list(self._by_id.values())

    def known(self, tensor: Tensor) -> Leaf | None:
        leaf = self._by_id.get(id(tensor))
        return leaf if leaf is not None and leaf.alive() is tensor else None

    def leaf_of(self, tensor: Tensor, module: ModuleRecord | None = None) -> Leaf:
        """A parameter that FSDP has gathered counts as the shard that it was gathered from."""
        leaf = self.behind(tensor) or self._add(tensor)
        if module is not None and leaf.module is None:
            leaf.module = module
        return leaf

    def behind(self, tensor: Tensor) -> Leaf | None:
        """Like `known`, also for a gathered parameter."""
        whole, leaf = self._gathered.get(id(tensor), (None, None))
        return (
            leaf if whole and leaf and whole() is tensor and leaf.alive() is not None else self.known(tensor)
        )

    def leaves_of(self, tensors: Iterable[Tensor]) -> dict[Leaf, Tensor]:
        """Each with the tensor on which its gradient ends up."""
        found: dict[Leaf, Any] = {}
        known = self._by_id.get
        for tensor in tensors:
            if (leaf := known(id(tensor))) is not None and leaf.alive() is tensor:
                found[leaf] = tensor
            else:
                leaf = self.leaf_of(tensor)
                found[leaf] = leaf.alive()
        return found

    def _add(self, tensor: Tensor) -> Leaf:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if is_parameter and (shard := shards.shard_behind(tensor)) is not None:
            leaf = self.leaf_of(shard)
            self._gathered[id(tensor)] = weakref.ref(tensor), leaf
            return leaf
        leaf = Leaf(is_parameter, tensor.numel(), self._order(), alive=weakref.ref(tensor))
        leaf.is_buffer = id(tensor) in self._buffers and self._buffers[id(tensor)]() is tensor
        self._by_id[id(tensor)] = leaf
        return leaf

    def note_buffer(self, tensor: Tensor) -> None:
        """It may come to require grad only later."""
        self._buffers[id(tensor)] = weakref.ref(tensor)
        if (leaf := self.known(tensor)) is not None:
            leaf.is_buffer = True

    def forget_the_dead(self) -> None:
        self._buffers = {key: ref for key, ref in self._buffers.items() if ref() is not None}
        self._gathered = {key: each for key, each in self._gathered.items() if each[0]() is not None}
        self._by_id = {key: leaf for key, leaf in self._by_id.items() if leaf.alive() is not None}


def tensors_of(leaves: Iterable[Leaf]) -> dict[Leaf, Tensor]:
    """Those of the leaves that are alive."""
    alive: dict[Leaf, Any] = {leaf: tensor for leaf in leaves if (tensor := leaf.alive()) is not None}
    return alive
