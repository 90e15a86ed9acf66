"""Finds this rank's own numbers inside the tensors of `torch.distributed`, and never communicates."""

import sys

import torch
from torch import Tensor

_HOME = "torch.distributed."


def are_in_use() -> bool:
    return f"{_HOME}tensor" in sys.modules and torch.distributed.is_initialized()


def is_distributed(tensor: Tensor) -> bool:
    return type(tensor).__module__.startswith(_HOME)


def is_awaited(tensor: Tensor) -> bool:
    """Whether it is the result of a collective call that has been waited for."""
    return is_distributed(tensor) and getattr(tensor, "completed", False) is True


def local_part(tensor: Tensor) -> Tensor:
    """A DTensor's shard, or the numbers of a result that `is_awaited`. Else the tensor itself."""
    while is_distributed(tensor):
        inner = getattr(tensor, "elem" if is_awaited(tensor) else "_local_tensor", None)
        if not isinstance(inner, Tensor):
            break
        tensor = inner
    return tensor
