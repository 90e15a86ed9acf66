"""Looks at a tensor's single elements, which is only done to explain a fault."""

import torch
from torch import Tensor

from gradviz.capture.measure.layout import INEXACT, dtype_name, local, shape_of
from gradviz.capture.measure.numbers import if_readable
from gradviz.model.records import BadElements, Sample, Value

MAX_ROWS = 32


@if_readable
def bad_elements(tensor: Tensor) -> BadElements | None:
    """Where a tensor is not finite, or None if it is finite throughout or cannot be read."""
    plain = local(tensor) if tensor.dtype in INEXACT else None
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
    at, low, high = _figures(tensor, index) or (None, None, None)
    return Sample(label, source, at, low, high, shape_of(tensor))


@if_readable
def _figures(tensor: Tensor, index: tuple[int, ...] | None) -> tuple[float | None, ...] | None:
    plain = local(tensor)
    if plain is None or plain.numel() == 0:
        return None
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
    return at, low, high
