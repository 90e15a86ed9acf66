"""A tensor's fingerprint. Its digest is integer arithmetic, and so the same on any device."""

import math
import random
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from gradviz.capture.measure import numbers
from gradviz.capture.measure.layout import dense
from gradviz.model.fingerprints import Print

WIDTH = 4096
MAX_ELEMENTS = 2**28
HUGE = 1e15
"""Larger numbers, as in a mask, count as this: their squares would overflow."""

Pending = Print | tuple[Tensor, Tensor, Tensor] | None
"""On a device, the three numbers stay there until the step ends."""

ZEROS = Print(0, 0.0, 0.0)


@numbers.if_readable
def take(tensor: Tensor) -> Pending:
    plain = dense(tensor)
    if plain is None or plain.numel() > MAX_ELEMENTS:
        return None
    found = [_of_part(part.reshape(-1).contiguous()) for part in numbers.parts(plain)]
    digest, norm, projection = found[0]
    if len(found) > 1:
        digests, norms, projections = map(torch.stack, zip(*found, strict=True))
        digest, norm, projection = _fold(digests, 2), torch.linalg.vector_norm(norms), _fold(projections, 2)
    if numbers.reads_at_once(plain):
        return Print(int(digest.item()), norm.item(), projection.item())
    return digest, norm, projection


def read_all(pending: Sequence[Pending]) -> list[Print | None]:
    waiting = [each for each in pending if each is not None and not isinstance(each, Print)]
    wide = [each for each in waiting if each[1].dtype is torch.float64]
    read: dict[int, Print | None] = {}
    for group in (wide, [each for each in waiting if each[1].dtype is not torch.float64]):
        columns = [numbers.read_all(column) for column in zip(*group, strict=True)]
        for each, digest, norm, projection in zip(group, *columns, strict=True):
            is_read = digest is not None and norm is not None and projection is not None
            read[id(each)] = Print(digest, norm, projection) if is_read else None
    return [each if isinstance(each, Print) else read.get(id(each)) for each in pending]


def _of_part(flat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Narrow types are widened first, so that equal numbers have equal digests."""
    real = flat if flat.dtype is torch.float64 else flat.float()
    digest = _fold((real if flat.is_floating_point() else flat.long()).view(torch.int32))
    norm = torch.linalg.vector_norm(real) if numbers.reads_at_once(real) else None
    if norm is None or not norm.item() < HUGE:
        real = real.nan_to_num(math.pi, math.e, -math.e).clamp_(-HUGE, HUGE)
        norm = torch.linalg.vector_norm(real)
    return digest, norm, _fold(real)


def _fold(flat: Tensor, level: int = 0) -> Tensor:
    """A weighted sum, taken row by row, so that a short list of weights serves any length."""
    weights, length = _weights(level, flat.dtype, flat.device), len(flat)
    if length <= WIDTH:
        return _weighted(flat, weights[:length])
    whole = length - length % WIDTH
    total = _fold(_weighted(flat[:whole].view(-1, WIDTH), weights), level + 1)
    return total if whole == length else total + _fold(flat[whole:], level)


def _weighted(rows: Tensor, weights: Tensor) -> Tensor:
    """A product needs no copy. But on a GPU it takes no integers, and autocast would narrow it."""
    if rows.is_cpu:
        return rows.dot(weights) if rows.ndim == 1 else rows.mv(weights)
    return (rows * weights).sum(-1, dtype=rows.dtype)


@cache
def _weights(level: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Python promises that `random()` gives the same numbers in every release. None is near zero, or even."""
    draw = random.Random(level).random
    drawn = [draw() * 2 - 1 for _ in range(WIDTH)]
    if dtype is torch.int32:
        return torch.tensor([int(each * 2**31) | 1 for each in drawn], dtype=dtype, device=device)
    return torch.tensor([each + math.copysign(0.5, each) for each in drawn], dtype=dtype, device=device)
