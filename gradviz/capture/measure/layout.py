"""What can be told of a tensor without reading it: its shape, its memory, and whether it can be read."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradviz.capture.compat import api, shards
from gradviz.model.records import Window

WIDE = frozenset({torch.float32, torch.float64})
REAL = WIDE | {torch.float16, torch.bfloat16}
INEXACT = REAL | {torch.complex64, torch.complex128}
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_ORDINARY = (Tensor, torch.nn.Parameter)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested or (type(tensor) is not Tensor and is_lazy(tensor)) else tuple(tensor.shape)


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether computing on this tensor would run a subclass's code, which might communicate or log."""
    return type(tensor) not in _ORDINARY and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def dense(tensor: Tensor) -> Tensor | None:
    """The tensor's numbers as a detached, real, strided tensor."""
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or has_own_dispatch(tensor):
        return None
    if tensor.layout is torch.strided:
        if api.is_hollow(tensor):
            return None
        plain = tensor.detach()
    elif tensor.is_sparse:
        plain = tensor.detach().coalesce().values()
    elif tensor.layout in _COMPRESSED:
        with torch.no_grad():  # `detach` would make a new sparse tensor, which torch warns about
            plain = tensor.values().detach()
    else:
        return None
    return torch.view_as_real(plain.resolve_conj()) if plain.is_complex() else plain


def local(tensor: Tensor) -> Tensor | None:
    """Like `dense`, but it also gives a shard. That shows NaN and Inf, and proves nothing to be zero."""
    return dense(tensor if type(tensor) in _ORDINARY else shards.local_part(tensor))


def is_simple(tensor: Tensor, dtypes: frozenset[torch.dtype] = WIDE) -> bool:
    plain = type(tensor) in _ORDINARY and tensor.layout is torch.strided
    return (
        plain and tensor.dtype in dtypes and not (tensor.is_meta or tensor.is_nested or api.is_hollow(tensor))
    )


def address_of(tensor: Tensor) -> int:
    try:
        return 0 if has_own_dispatch(tensor) else api.data_address(tensor)
    except RuntimeError:
        return 0


def updated_part(parameter: Tensor) -> Tensor:
    """The rows that a sparse gradient touches, so that a large table is not read at every step."""
    gradient = parameter.grad
    if gradient is None or not gradient.is_sparse or parameter.layout is not torch.strided:
        return parameter
    return parameter.detach()[api.sparse_rows(gradient)] if gradient.sparse_dim() else parameter


def window(tensor: Tensor) -> Window | None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return Window(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def overlap(first: Window, second: Window) -> bool:
    """Whether two windows on one storage share an element."""
    if 0 in first.shape or 0 in second.shape:
        return False
    if first == second:
        return True
    ends = [
        w.offset + sum((n - 1) * step for n, step in zip(w.shape, w.strides, strict=True))
        for w in (first, second)
    ]
    if ends[0] < second.offset or ends[1] < first.offset:
        return False
    covered = torch.zeros(max(ends) + 1, dtype=torch.bool, device="cpu")
    covered.as_strided(first.shape, first.strides, first.offset).fill_(True)
    return bool(covered.as_strided(second.shape, second.strides, second.offset).any())
