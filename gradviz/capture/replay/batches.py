"""Tells which rows of a dataset the tensors of a batch hold."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradviz.capture.compat import deep
from gradviz.model.experiments import Batch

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


def tensors_in_batch(item: object, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif depth and isinstance(item, list | tuple | dict):
        for each in dict.values(item) if isinstance(item, dict) else item[:64]:
            yield from tensors_in_batch(each, depth - 1)
    elif depth and type(data := getattr(item, "__dict__", {}).get("data")) is dict:  # a `UserDict`
        yield from tensors_in_batch(data, depth - 1)
