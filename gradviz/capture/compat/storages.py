"""Finds the memory behind tensors and backward nodes. It allocates none, and runs no hook."""

from collections.abc import Iterator
from itertools import islice
from types import FunctionType, MemberDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.parameter import is_lazy

from gradviz.capture.compat import api, saved

MAX_ITEMS = 256
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


def storages_of(tensor: Tensor, depth: int = 3) -> list[tuple[int, int, str]]:
    """The identity, bytes and device of each storage that a tensor uses."""
    try:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            parts = _wrapped_by(tensor)
        elif tensor.layout in _SPARSE_PARTS:
            with torch.no_grad():
                parts = [getattr(tensor, name)() for name in _SPARSE_PARTS[tensor.layout]]
        elif tensor.is_meta or is_lazy(tensor):
            return []
        else:
            storage = api.unwrapped(tensor).untyped_storage()
            return [(storage._cdata, storage.nbytes(), str(storage.device))]
    except (RuntimeError, NotImplementedError):  # as for MKL-DNN's layout
        return []
    return [each for part in parts for each in storages_of(part, depth - 1)] if depth else []


def _wrapped_by(tensor: Tensor) -> list[Tensor]:
    """A subclass such as DTensor has its memory in attributes."""
    slots = (each for each in vars(type(tensor)).values() if type(each) is MemberDescriptorType)
    return [*tensors_within([*vars(tensor).values(), *(getattr(tensor, s.__name__, None) for s in slots)])]


def kept_by(node: Node) -> Iterator[Tensor]:
    """Its saved tensors, what hooks have packed in their place, and what a Function has put on its `ctx`."""
    if isinstance(node, api.CustomNode):
        yield from tensors_within(vars(node))
    elif not saved.saves(node):
        return
    for _, tensor in saved.saved_tensors(node):
        if tensor is not None:
            yield tensor
    for packed, hook in saved.packed_tensors(node):
        yield from tensors_within(packed)
        yield from _checkpointed_inputs(hook)


def _checkpointed_inputs(hook: object) -> Iterator[Tensor]:
    """A checkpoint that is not reentrant keeps its inputs in the closure of its hook."""
    if type(hook) is FunctionType and hook.__module__ == "torch.utils.checkpoint":
        for cell in hook.__closure__ or ():
            for given in getattr(cell.cell_contents, "saved_args", ()):
                yield from tensors_within(given.data if type(given).__name__ == "SavedTensor" else given)


def tensors_within(item: Any, depth: int = 3) -> Iterator[Tensor]:
    kind = type(item)
    if issubclass(kind, Tensor):
        yield item
    elif kind in (list, tuple, dict) and depth:
        for part in islice(item.values() if kind is dict else item, MAX_ITEMS):
            yield from tensors_within(part, depth - 1)
