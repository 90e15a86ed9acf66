"""Sums and norms of tensors. What cannot be read gives None."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial, wraps
from itertools import chain
from operator import attrgetter
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from gradviz.capture.compat import api, shards
from gradviz.capture.measure import failures
from gradviz.capture.measure.layout import REAL, WIDE, dense, is_simple, local

LARGE = 1e6
PART_SIZE = 2**20
UNREADABLE = (RuntimeError, TypeError, NotImplementedError, ValueError, IndexError)

Numbers = list[float | None]
P = ParamSpec("P")
T = TypeVar("T")

reads_at_once: Callable[[Tensor], bool] = attrgetter("is_cpu")
"""Reading a number from an accelerator waits for all its work, so those are read in batches."""


def if_readable(look: Callable[P, T]) -> Callable[P, T | None]:
    """Makes a look give None when it fails, as any can on a device that is full or has hit an assert."""

    @wraps(look)
    def attempt(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return look(*args, **kwargs)
        except UNREADABLE as error:
            failures.note(error)
            return None

    return attempt


def lazy_total(tensor: Tensor) -> Tensor | None:
    """The sum of the elements, left on the device. It is finite if they all are, barring overflow."""
    try:
        if is_simple(tensor):
            return (tensor.detach() if tensor.requires_grad else tensor).sum()
        return _reduced(tensor, torch.sum)
    except UNREADABLE as error:
        failures.note(error)
        return _on_host(tensor) if failures.is_out_of_memory(error) and tensor.numel() == 1 else None


@if_readable
def _on_host(single: Tensor) -> Tensor | None:
    """A loss is worth a wait, which needs no memory on the device."""
    return _reduced(single.detach().cpu(), torch.sum)


@if_readable
def lazy_norm(tensor: Tensor) -> Tensor | None:
    if tensor.is_cpu and is_simple(tensor) and tensor.is_contiguous():  # several times faster there
        flat = tensor.detach().view(-1)
        return flat.dot(flat).sqrt()
    return _reduced(tensor, torch.linalg.vector_norm)


def lazy_ends(tensor: Tensor) -> Sequence[Tensor | None]:
    """The least and the greatest element, which tell NaN, Inf and -Inf apart. See `extreme`."""
    return _ends(tensor) or (None, None)


@if_readable
def _ends(tensor: Tensor) -> Sequence[Tensor] | None:
    plain = tensor.detach() if is_simple(tensor, REAL) else local(tensor)
    if plain is None or not plain.numel():
        return None if plain is None else [plain.sum()] * 2
    if not plain.is_contiguous():  # as with channels last, which is contiguous in another order
        plain = plain.permute(sorted(range(plain.dim()), key=plain.stride().__getitem__, reverse=True))
    return plain.aminmax() if plain.is_contiguous() else (plain.amin(), plain.amax())  # it would copy


def extreme(low: float | None, high: float | None) -> float | None:
    """The end that is further from zero. It is -Inf only if there is no other element that is not finite."""
    if low is None or high is None:
        return None
    return low if low != low or -low > high else high


@if_readable
def lazy_peak(tensor: Tensor) -> Tensor | None:
    """The greatest magnitude. Unlike a sum it cannot overflow, and is NaN only if an element is."""
    plain = local(tensor)
    if plain is None or not plain.numel():
        return lazy_total(tensor)
    if reads_at_once(plain):  # the CPU takes ten times as long over this norm
        return torch.stack(plain.aminmax()).abs().max()
    return _reduced(plain, partial(torch.linalg.vector_norm, ord=math.inf))


def lazy_peaks(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The `lazy_peak` of each from one kernel, or nothing if they do not suit it."""
    if tensors and all(is_simple(each, REAL) and each.numel() for each in tensors):
        with suppress(*UNREADABLE):
            return api.norms(_detached(tensors), math.inf)
    return ()


def _detached(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.detach() if each.requires_grad else each for each in tensors]


def _reduced(tensor: Tensor, reduce: Callable[..., Tensor]) -> Tensor | None:
    """Reduces in at least float32. The CPU does that on a widened copy, so it is given a part at a time."""
    plain = local(tensor)
    if plain is None or plain.dtype in WIDE:
        return None if plain is None else reduce(plain)
    found = [reduce(part, dtype=torch.float32) for part in (parts(plain) if plain.is_cpu else [plain])]
    return found[0] if len(found) == 1 else reduce(torch.stack(found))


def parts(plain: Tensor) -> Iterator[Tensor]:
    """Views that cover the tensor, each small enough to copy."""
    if plain.numel() <= PART_SIZE:
        yield plain
    elif len(plain) == 1:
        yield from parts(plain[0])
    else:
        for rows in plain.split(max(PART_SIZE * len(plain) // plain.numel(), 1)):
            yield from parts(rows)


def read(scalar: Tensor | None) -> float | None:
    try:
        return None if scalar is None else scalar.item()
    except UNREADABLE as error:
        failures.note(error)
        return None


def read_all(scalars: Sequence[Tensor | None]) -> Numbers:
    """Reads many scalars with one wait per device."""
    found: Numbers = []
    waiting: dict[torch.device, dict[torch.dtype, dict[int, Tensor]]] = {}
    for scalar in scalars:
        if scalar is not None and reads_at_once(scalar):
            found.append(read(scalar))
            continue
        if scalar is not None:
            waiting.setdefault(scalar.device, {}).setdefault(scalar.dtype, {})[len(found)] = scalar
        found.append(None)
    for groups in waiting.values():
        read_here = _read_together([[*group.values()] for group in groups.values()])
        for index, number in zip(chain(*groups.values()), read_here, strict=True):
            found[index] = number
    return found


def _read_together(groups: list[list[Tensor]]) -> Numbers:
    """Each has one dtype. A GPU would join mixed ones with a kernel for each scalar."""
    try:
        stacks = [*map(torch.stack, groups)]
        return (stacks[0] if len(stacks) == 1 else torch.cat(stacks)).tolist()
    except UNREADABLE:  # as with batched gradients
        return list(map(read, chain(*groups)))


def total(tensor: Tensor) -> float | None:
    return read(tensor if tensor.dim() == 0 and is_simple(tensor) else lazy_total(tensor))


def totals(tensors: Sequence[Tensor]) -> Numbers:
    return read_all(lazy_totals(tensors))


def lazy_totals(tensors: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """For each tensor, a number that depends on all its elements, by the cheapest means of the device."""
    return list(map(lazy_total, tensors)) if tensors and reads_at_once(tensors[0]) else lazy_norms(tensors)


def plain_norms(tensors: Sequence[Tensor | None]) -> list[float] | None:
    """The norms of ordinary CPU tensors, if none is zero or large. A dot product costs no more than a sum."""
    found = []
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.dtype not in WIDE or not reads_at_once(tensor):
            return None
        try:
            flat = tensor.detach() if tensor.requires_grad else tensor
            flat = flat if flat.dim() == 1 else flat.ravel()
            norm = math.sqrt(flat.dot(flat).item())
        except UNREADABLE:  # sparse or nested
            norm = norms([tensor])[0] or 0.0
        if not norm > 0:
            return None
        found.append(norm)
    return found if sum(found) <= LARGE else None


def norms(tensors: Sequence[Tensor]) -> Numbers:
    """Each tensor's norm: zero only if all its elements are, and finite if all of them are."""
    return confirmed_norms(read_all(lazy_norms(tensors)), tensors)


def lazy_norms(tensors: Sequence[Tensor]) -> Sequence[Tensor | None]:
    kinds = WIDE if tensors and tensors[0].is_cpu else REAL  # the CPU would widen each into a copy
    if tensors and all(is_simple(each, kinds) for each in tensors):
        with suppress(*UNREADABLE):
            is_wide = all(each.dtype in WIDE for each in tensors)
            return api.norms(_detached(tensors), 2, None if is_wide else torch.float32)
    return [lazy_norm(tensor) for tensor in tensors]


def confirmed_norms(
    found: Numbers, tensors: Sequence[Tensor], peaks: dict[int, float | None] | None = None
) -> Numbers:
    """Squares underflow and overflow long before the elements do, so take the largest instead.

    `peaks` are those that have been read already, by index.
    """
    if 0 in found or math.inf in found:
        doubtful, peaks = [index for index, norm in enumerate(found) if norm in (0, math.inf)], peaks or {}
        unread = [index for index in doubtful if index not in peaks]
        peaks = peaks | dict(zip(unread, read_all([lazy_peak(tensors[i]) for i in unread]), strict=True))
        for index in doubtful:
            found[index] = found[index] if peaks[index] is None else peaks[index]
            if found[index] == 0 and shards.is_distributed(tensors[index]):
                found[index] = None
    return found


def bad_among(items: Iterable[T], found: Numbers) -> list[T]:
    return [item for item, number in zip(items, found, strict=True) if is_bad(number)]


def has_nan(found: Numbers) -> bool:
    return any(number != number for number in found)


def any_holds_nan(tensors: Sequence[Tensor]) -> bool:
    return has_nan(norms(tensors))


def is_bad(number: float | None) -> bool:
    return number is not None and not math.isfinite(number)


@if_readable
def checksum(tensor: Tensor) -> tuple[float, ...] | None:
    """Changes when the elements do, also when they only swap places."""
    plain = dense(tensor)
    if plain is None:
        return None
    total = weighted = 0.0
    for index, part in enumerate(parts(plain)):
        flat = part.reshape(-1).float().nan_to_num(0.0, 1.0, -1.0)
        weights = torch.linspace(index + 1, index + 2, len(flat), dtype=flat.dtype, device=flat.device)
        total, weighted = total + float(flat.sum()), weighted + float((flat * weights).sum())
    return total, weighted
