"""Measures how far an optimizer step moves each parameter, judging by a sample of its elements."""

import math

from torch import Tensor, finfo

from gradviz.capture.measure import layout, numbers
from gradviz.capture.measure.numbers import Numbers
from gradviz.model.facts import LeafUpdate, Precision
from gradviz.model.records import Leaf

SAMPLE_SIZE = 1024

Positions = dict[Leaf, tuple[Tensor | None, float | None]]
"""For each parameter, a copy of the sample, and a total of all its elements if that was taken."""


def positions(members: dict[Leaf, Tensor], with_totals: bool) -> Positions:
    """Totals show a change that the sample misses, and cost a read of every element."""
    totals = (
        numbers.totals([*map(layout.updated_part, members.values())])
        if with_totals
        else [None] * len(members)
    )
    return {
        leaf: (_sample(tensor), total) for (leaf, tensor), total in zip(members.items(), totals, strict=True)
    }


def note(
    start: Positions, members: dict[Leaf, Tensor], totals: Numbers, uses: dict[Leaf, LeafUpdate]
) -> None:
    """Says in each parameter's use whether it moved, and how far for its size."""
    compared = []
    samples: list[Tensor] = []
    for (leaf, tensor), total in zip(members.items(), totals, strict=True):
        (before, old_total), after = start[leaf], _sample(tensor)
        if before is not None and after is not None and before.shape == after.shape:
            compared.append(
                (uses[leaf], tensor, None if old_total is None else total != old_total, before.numel())
            )
            samples += after.sub_(before), before
    norms = numbers.norms(samples)
    for (use, tensor, total_moved, count), moved, size in zip(compared, norms[::2], norms[1::2], strict=True):
        use.changed = moved != 0 or total_moved
        use.ratio = moved / size if moved is not None and size else None
        if use.changed is False and count < tensor.numel() and tensor.grad is not None:
            seen = _sample(tensor.grad)
            if seen is None or not numbers.norms([seen])[0]:
                use.changed = None  # the sample missed the active rows
        if use.changed is False and tensor.dtype not in layout.WIDE and size and math.isfinite(size):
            typical = size / math.sqrt(count)
            gap = finfo(tensor.dtype).eps * 2 ** math.floor(math.log2(typical * 1.001))
            use.precision = Precision(layout.dtype_name(tensor.dtype), typical, gap)


def checksum(members: dict[Leaf, Tensor]) -> float | None:
    """Equal on ranks whose replicas are."""
    samples = [_sample(tensor) for leaf, tensor in members.items() if leaf.is_replicated]
    totals = numbers.read_all([each.sum() for each in samples if each is not None])
    return math.fsum(filter(None, totals)) if totals and not any(map(numbers.is_bad, totals)) else None


@numbers.if_readable
def _sample(tensor: Tensor) -> Tensor | None:
    plain = tensor.detach() if layout.is_simple(tensor) else layout.local(tensor)
    if plain is None or not plain.is_floating_point() or not plain.numel():
        return None
    stride = plain.numel() // SAMPLE_SIZE | 1  # an odd stride does not stay in one column
    sample = plain if stride == 1 else plain.ravel()[::stride]
    return sample.clone() if sample.dtype in layout.WIDE else sample.float()
