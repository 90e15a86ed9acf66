"""Tells which rows of a dataset the tensors of a batch hold."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from gradviz.capture.compat import deep
from gradviz.capture.replay.flow import size
from gradviz.capture.replay.tape import Slot, Tape
from gradviz.model.experiments import Batch
from gradviz.model.operators import Trait

MAX_ROWS = 65_536


def loaded(iterator: Any) -> Batch | None:
    """The batch that a `DataLoader` has just given."""
    if (found := deep.last_batch(iterator)) is None:
        return None
    rows, beneath, is_stacked = found
    return Batch(tuple(rows), beneath and tuple(beneath), is_loaded=True, is_stacked=is_stacked)  # type: ignore[arg-type]


def picked(args: tuple[Any, ...]) -> Batch | None:
    """The rows of `data[indices]`. Those that follow each other could be a stretch of time."""
    index = args[1] if len(args) == 2 else None
    if type(index) is not Tensor or index.dtype is not torch.int64 or index.ndim != 1 or not index.is_cpu:
        return None
    if not 1 < len(index) <= MAX_ROWS or bool((index.diff() >= 0).all()):
        return None
    return Batch(tuple(index.tolist()), None, is_loaded=False, is_stacked=True)


def behind(tape: Tape, slot: Slot | None) -> Batch | None:
    """The loaded batch whose samples are the slot's rows, through calls that leave each in its place."""
    count, makers = slot.shape[:1] if slot else (), {made: op for op in tape.ops for made in op.made}
    while slot is not None and slot.batch is None and (op := makers.get(slot)):
        given = [each for each in op.reads if each.shape[:1] == count and size(each) * 2 > size(slot)]
        is_in_place = op.operator.has(Trait.CAST, Trait.ARITHMETIC) and not op.operator.has(Trait.MIXING)
        slot = given[0] if len(given) == 1 and (is_in_place or op.operator.has(Trait.KEEPS_ORDER)) else None
    batch = slot and slot.batch
    return batch if batch and batch.is_loaded and (len(batch.rows),) == count else None


def tensors_in_batch(item: object, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif depth and isinstance(item, list | tuple | dict):
        for each in dict.values(item) if isinstance(item, dict) else item[:64]:
            yield from tensors_in_batch(each, depth - 1)
    elif depth and type(data := getattr(item, "__dict__", {}).get("data")) is dict:  # a `UserDict`
        yield from tensors_in_batch(data, depth - 1)
    elif depth and is_dataclass(item):
        yield from tensors_in_batch(getattr(item, "__dict__", None), depth - 1)
