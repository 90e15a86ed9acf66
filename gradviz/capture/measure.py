"""Reads numbers off tensors without touching their graphs. What cannot be read gives None."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradviz.capture import peek, private
from gradviz.model.records import BadElements, Sample, Value, Window

MAX_ROWS = 32
LARGE = 1e6
UNREADABLE = (RuntimeError, TypeError, NotImplementedError, ValueError, IndexError)
WIDE = frozenset({torch.float32, torch.float64})
INEXACT = WIDE | {torch.float16, torch.bfloat16, torch.complex64, torch.complex128}
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_ORDINARY = (Tensor, torch.nn.Parameter)

reads_at_once: Callable[[Tensor], bool] = attrgetter("is_cpu")
"""Reading a number from an accelerator waits for all its work, so those are read in batches."""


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
        plain = tensor.detach()
    elif tensor.is_sparse:
        plain = tensor.detach().coalesce().values()
    elif tensor.layout in _COMPRESSED:
        with torch.no_grad():  # `detach` would make a new sparse tensor, which torch warns about
            plain = tensor.values().detach()
    else:
        return None
    return torch.view_as_real(plain.resolve_conj()) if plain.is_complex() else plain


def lazy_total(tensor: Tensor) -> Tensor | None:
    """The sum of the elements, left on the device. It is finite if they all are, barring overflow."""
    try:
        if _is_simple(tensor):
            return (tensor.detach() if tensor.requires_grad else tensor).sum()
        plain = dense(tensor)
        if plain is None:
            return None
        return plain.sum() if plain.dtype in WIDE else plain.sum(dtype=torch.float32)
    except UNREADABLE:
        return None


def lazy_norm(tensor: Tensor) -> Tensor | None:
    try:
        plain = dense(tensor)
        if plain is None:
            return None
        norm: Tensor = torch.linalg.vector_norm(plain, dtype=None if plain.dtype in WIDE else torch.float32)
    except UNREADABLE:
        return None
    return norm


def tiny_norm(gradient: Tensor) -> float | None:
    """The norm of a tiny gradient that backward has just made, if it is finite. It needs no torch call."""
    if type(gradient) is Tensor and gradient.dtype is torch.float32 and reads_at_once(gradient):
        elements = peek.elements(gradient)
        if elements and math.isfinite(norm := math.hypot(*elements)):
            return norm
    return None


def read(scalar: Tensor | None) -> float | None:
    try:
        return None if scalar is None else scalar.item()
    except UNREADABLE:
        return None


def read_all(scalars: Sequence[Tensor | None]) -> list[float | None]:
    """Reads many scalars with one wait per device."""
    found: list[float | None] = []
    waiting: dict[torch.device, dict[int, Tensor]] = {}
    for scalar in scalars:
        if scalar is not None and reads_at_once(scalar):
            found.append(read(scalar))
            continue
        if scalar is not None:
            waiting.setdefault(scalar.device, {})[len(found)] = scalar
        found.append(None)
    for group in waiting.values():
        for index, number in zip(group, _read_together(list(group.values())), strict=True):
            found[index] = number
    return found


def _read_together(scalars: list[Tensor]) -> list[float | None]:
    try:
        return torch.stack(scalars).tolist()
    except UNREADABLE:  # as with batched gradients
        return list(map(read, scalars))


def total(tensor: Tensor) -> float | None:
    return read(tensor if tensor.dim() == 0 and _is_simple(tensor) else lazy_total(tensor))


def totals(tensors: Sequence[Tensor]) -> list[float | None]:
    return read_all(lazy_totals(tensors))


def lazy_totals(tensors: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """For each tensor, a number that depends on all its elements, by the cheapest means of the device."""
    return list(map(lazy_total, tensors)) if tensors and reads_at_once(tensors[0]) else lazy_norms(tensors)


def are_mild(tensors: Sequence[Tensor | None]) -> bool:
    """A test cheaper than `norms` that none is all zeros, huge or non-finite. False means unknown."""
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.dtype not in WIDE or not reads_at_once(tensor):
            return False
        is_plain = tensor.layout is torch.strided and not tensor.requires_grad and not tensor.is_nested
        summed = tensor.sum().item() if is_plain else total(tensor)
        # The rows of a softmax's gradient cancel, so a sum of 0 says little.
        if not 0 < abs(summed or norms([tensor])[0] or 0.0) < LARGE:
            return False
    return True


def mild_norms(tensors: Sequence[Tensor]) -> list[float] | None:
    """The norms of ordinary CPU tensors, if none is zero and they add up to nothing large."""
    if not tensors or not all(_is_simple(each) and reads_at_once(each) for each in tensors):
        return None
    found = [norm or 0.0 for norm in read_all(lazy_norms(tensors))]
    return found if all(found) and sum(found) <= LARGE else None


def norms(tensors: Sequence[Tensor]) -> list[float | None]:
    """Each tensor's norm: zero only if all its elements are, and finite if all of them are."""
    return confirmed_norms(read_all(lazy_norms(tensors)), tensors)


def lazy_norms(tensors: Sequence[Tensor]) -> Sequence[Tensor | None]:
    if tensors and all(map(_is_simple, tensors)):
        return private.norms([each.detach() if each.requires_grad else each for each in tensors])
    return [lazy_norm(tensor) for tensor in tensors]


def confirmed_norms(found: list[float | None], tensors: Sequence[Tensor]) -> list[float | None]:
    """Squares underflow and overflow long before the elements do, so take the largest instead."""
    if 0 in found or math.inf in found:
        doubtful = [index for index, norm in enumerate(found) if norm in (0, math.inf)]
        for index, largest in zip(doubtful, read_all([_largest(tensors[i]) for i in doubtful]), strict=True):
            found[index] = largest or 0.0
    return found


def _is_simple(tensor: Tensor) -> bool:
    plain = type(tensor) in _ORDINARY and tensor.layout is torch.strided
    return plain and tensor.dtype in WIDE and not tensor.is_meta and not tensor.is_nested


def _largest(tensor: Tensor) -> Tensor | None:
    plain = dense(tensor)
    return plain.abs().max() if plain is not None and plain.numel() else None


def is_bad(number: float | None) -> bool:
    return number is not None and not math.isfinite(number)


def bad_elements(tensor: Tensor) -> BadElements | None:
    """Where a tensor is not finite, or None if it is finite throughout."""
    plain = dense(tensor) if tensor.dtype in INEXACT else None
    if plain is None:
        return None
    bad = ~plain.isfinite()
    count = int(bad.sum())
    if count == 0:
        return None
    nan = plain.isnan()
    nans = int(nan.sum())
    shown = nan if nans else bad  # NaN does more harm than the Inf of a mask around it
    flat = int(shown.reshape(-1).to(torch.uint8).argmax())
    index: list[int] = []
    for size in reversed(plain.shape):
        flat, position = divmod(flat, size)
        index.insert(0, position)
    rows = tuple(
        tuple(shown.movedim(axis, 0).reshape(size, -1).any(1).nonzero()[:MAX_ROWS, 0].tolist())
        for axis, size in enumerate(plain.shape[:2])
    )
    first = plain[tuple(index)].item()
    return BadElements(nans, count - nans, plain.numel(), tuple(index), first, rows, dtype_name(tensor.dtype))


def sample(label: str, source: Value | None, tensor: Tensor, index: tuple[int, ...] | None) -> Sample:
    """An operand's range and, if it broadcasts to the result, its element behind `index`."""
    plain, shape = dense(tensor), shape_of(tensor)
    if plain is None or plain.numel() == 0:
        return Sample(label, source, None, None, None, shape)
    at = None
    if index is not None and plain.dim() <= len(index):
        own = [
            0 if size == 1 else i
            for size, i in zip(plain.shape, index[len(index) - plain.dim() :], strict=True)
        ]
        if all(i < size for i, size in zip(own, plain.shape, strict=True)):
            at = float(plain[tuple(own)])
    finite = plain[plain.isfinite()] if plain.is_floating_point() else plain
    low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (None, None)
    return Sample(label, source, at, low, high, shape)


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


def checksum(tensor: Tensor) -> tuple[float, ...] | None:
    """Changes when the elements do, also when they only swap places."""
    plain = dense(tensor)
    if plain is None:
        return None
    flat = plain.reshape(-1).float().nan_to_num(0.0, 1.0, -1.0)
    weights = torch.linspace(1, 2, len(flat), dtype=flat.dtype, device=flat.device)
    return float(flat.sum()), float((flat * weights).sum())
