"""The least and greatest of a tensor's elements, and of their sums, taken a small part at a time."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from gradviz.capture.measure.layout import WIDE

MIN_PART_SIZE = 2**16
MAX_PARTS = 64
"""A loss's input can be the largest tensor of a run, so no more than this share of it is ever copied."""

Range = tuple[float, float]


def of_elements(plain: Tensor) -> Range:
    return _range(map(_widened, _blocks(plain, _part_size(plain))))


def of_sums(plain: Tensor, axis: int, exponentiate: bool = False) -> Range:
    size = _part_size(plain)

    def total(part: Tensor) -> Tensor:
        return (_widened(part).exp() if exponentiate else _widened(part)).sum(axis)

    def sums(lanes: Tensor) -> Tensor:
        first, *others = lanes.split(size, axis)
        return sum(map(total, others), start=total(first))

    return _range(map(sums, _blocks(plain, size, whole_axis=axis)))


def _part_size(plain: Tensor) -> int:
    return max(plain.numel() // MAX_PARTS, MIN_PART_SIZE)


def _blocks(plain: Tensor, size: int, whole_axis: int | None = None) -> Iterator[Tensor]:
    """Views that cover the tensor. One is larger than `size` only if its `whole_axis` is."""
    axis = next((axis for axis, length in enumerate(plain.shape) if length > 1 and axis != whole_axis), None)
    if plain.numel() <= size or axis is None:
        yield plain
        return
    for block in plain.split(max(size * plain.shape[axis] // plain.numel(), 1), axis):
        yield from _blocks(block, size, whole_axis)


def _widened(part: Tensor) -> Tensor:
    return part if part.dtype in WIDE else part.float()


def _range(parts: Iterable[Tensor]) -> Range:
    ends = [end for pair in map(torch.aminmax, parts) for end in pair]
    low, high = torch.stack(torch.stack(ends).aminmax() if len(ends) > 2 else ends).tolist()
    return low, high
