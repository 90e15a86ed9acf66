"""Gives the live tensors of a step their slots, and copies those that come from outside it."""

from itertools import count
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from gradviz.capture.compat import api
from gradviz.capture.record import Leaves
from gradviz.capture.replay import budget
from gradviz.capture.replay.tape import Drawn, Slot, Tape, Unplayable
from gradviz.model.experiments import Batch
from gradviz.model.records import Site

MAX_ORIGINS = 4096
_PLAIN = (int, float, bool, complex, str, type(None), type(...), range, torch.dtype, torch.device, torch.Size)
PLAIN_TYPES = frozenset({*_PLAIN, torch.layout, torch.memory_format, torch.qscheme})
_LAYOUTS = (torch.strided, torch.sparse_coo)
_memories = count()


class Foreign(Exception):
    """An argument that cannot be kept, such as a function."""


class Origin(NamedTuple):
    site: Site | None = None
    batch: Batch | None = None
    is_noise: bool = False


class Origins:
    """Where tensors came from that no recorded call made. They may be used in a later step."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[ref[Tensor], Origin]] = {}

    def note(self, tensor: Tensor, origin: Origin) -> None:
        if len(self._known) >= MAX_ORIGINS:
            alive = [pair for pair in self._known.items() if pair[1][0]() is not None]
            self._known = dict(alive[-MAX_ORIGINS // 2 :])
        self._known[id(tensor)] = ref(tensor), origin

    def of(self, tensor: Tensor) -> Origin:
        known = self._known.get(id(tensor))
        return known[1] if known and known[0]() is tensor else Origin()


class Slots:
    def __init__(self, tape: Tape, origins: Origins, leaves: Leaves, earlier: "Slots | None") -> None:
        self.copy = budget.Copier(tape).copy
        self._tape, self._origins, self._leaves = tape, origins, leaves
        self._known: dict[int, tuple[ref[Tensor], Slot]] = {}
        self._versions: dict[Slot, int | None] = {}
        self._written: set[int] = set()
        self._added: list[int] = []
        # Ids, since a slot would keep its copy, and that of the step before.
        lasting = earlier.latest.items() if earlier else ()
        self._earlier = {key: pair for key, pair in lasting if pair[0]() is not None}
        self.latest: dict[int, tuple[ref[Tensor], int]] = {}
        self._collecting: dict[int, ref[Tensor]] = {}

    def known(self, tensor: Tensor) -> Slot | None:
        known = self._known.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def forget(self, tensor: Tensor) -> None:
        """It was changed out of sight, so that its next use copies it."""
        self._known.pop(id(tensor), None)

    def mark(self) -> int:
        return len(self._added)

    def forget_since(self, mark: int) -> None:
        for key in self._added[mark:]:
            self._known.pop(key, None)

    def alive(self) -> list[tuple[Tensor, Slot]]:
        return [(tensor, slot) for held, slot in self._known.values() if (tensor := held()) is not None]

    def leaves(self) -> list[tuple[Tensor, Slot]]:
        """The live tensors that collect gradients."""
        found = (
            (tensor, self.known(tensor))
            for held in self._collecting.values()
            if (tensor := held()) is not None
        )
        return [(tensor, slot) for tensor, slot in found if slot and tensor.requires_grad and tensor.is_leaf]

    def read(self, tensor: Tensor) -> Slot:
        slot = self.known(tensor)
        # An optimizer that calls a closure changes the parameters between the calls.
        is_watched = slot is not None and slot in self._versions and slot.memory not in self._written
        if slot is None or (is_watched and self._versions[slot] != api.version(tensor)):
            slot = self._from_outside(tensor)
        if tensor.requires_grad and tensor.is_leaf:
            self._collecting[id(tensor)] = self._known[id(tensor)][0]
        return slot

    def add(self, tensor: Tensor, shares: Slot | None = None) -> Slot:
        is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout in _LAYOUTS
        # Torch warns whenever some of these are made.
        if not is_plain or tensor.is_nested or tensor.is_meta or tensor.dtype is torch.complex32:
            raise Unplayable("it uses a kind of tensor that is not copied, such as a nested or wrapped one")
        memory = shares.memory if shares else next(_memories)
        slot = Slot(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.requires_grad, memory)
        self._known[id(tensor)] = (held := ref(tensor)), slot
        self.latest[id(tensor)] = held, id(slot)
        self._added.append(id(tensor))
        return slot

    def add_result(self, tensor: Tensor, operands: list[Tensor]) -> Slot:
        storage = api.storage_id(tensor)
        shares = next((self.known(each) for each in operands if api.storage_id(each) == storage), None)
        if shares is None:
            self._tape.work += budget.size_of(tensor)
        return self.add(tensor, shares if storage else None)

    def add_written(self, tensor: Tensor) -> Slot:
        before = self.known(tensor)
        slot = self.add(tensor, before)
        if before is not None:
            slot.before, slot.is_parameter, slot.batch = before, before.is_parameter, before.batch
        self._written.add(slot.memory)
        return slot

    def keep(self, item: Any, tensors: list[Tensor], reads: list[Slot]) -> Any:
        """Arguments with slots for their tensors, which are added to the two lists."""
        kind = type(item)
        if kind in PLAIN_TYPES:
            return item
        if isinstance(item, Tensor) and not is_lazy(item):
            tensors.append(item)
            reads.append(slot := self.read(item))
            return slot
        if isinstance(item, list | tuple):
            kept = [self.keep(each, tensors, reads) for each in item]
            return kept if isinstance(item, list) else tuple(kept)
        if kind is slice:
            return slice(*self.keep((item.start, item.stop, item.step), tensors, reads))
        if kind is torch.Generator:
            return Drawn(item.device, item.get_state())
        if kind.__module__ == "numpy" and item.dtype.kind in "biuf":
            return self.keep(torch.tensor(item), [], reads) if item.ndim else item.item()
        raise Foreign

    def _from_outside(self, tensor: Tensor) -> Slot:
        last = self.latest.get(id(tensor)) or self._earlier.get(id(tensor))
        slot = self.add(tensor)
        slot.was = last[1] if last and last[0]() is tensor else None
        slot.copy, slot.original, slot.unseen = self.copy(tensor), ref(tensor), not tensor.is_leaf
        slot.made_at, slot.batch, slot.is_noise = self._origins.of(tensor)
        is_trained = tensor.requires_grad and tensor.is_leaf
        slot.leaf = self._leaves.leaf_of(tensor) if is_trained else self._leaves.known(tensor)
        slot.is_parameter = isinstance(tensor, Parameter) or bool(slot.leaf and slot.leaf.optimizer)
        if slot.is_parameter:
            self._versions[slot] = api.version(tensor)
        return slot
