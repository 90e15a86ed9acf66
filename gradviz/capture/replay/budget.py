"""How much a recorded step may hold, and where its copies go."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from gradviz.capture.compat import deep
from gradviz.capture.replay.tape import Tape, Unplayable

MAX_OPS = 100_000
SHARE = 8
"""A step's copies may take this fraction of the memory. Three steps are held at most."""


@cache
def limit() -> int:
    """In bytes. A container's own limit counts, where it has one."""
    total = 8 << 30
    with suppress(AttributeError, ValueError, OSError):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(ValueError, OSError):
            total = min(total, int(Path("/sys/fs/cgroup", name).read_text()))
    return total // SHARE


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size() if tensor.layout is torch.strided else 0


def over(what: str) -> Unplayable:
    return Unplayable(f"{what} over the budget of {limit() / 1e6:,.0f} MB; try a smaller batch or model")


class Copier:
    """Copies stay on a device while they take no more than the same share of what it has free."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._room: dict[torch.device, int] = {}

    def copy(self, tensor: Tensor) -> Tensor:
        size, device = size_of(tensor), tensor.device
        self._tape.size += size
        if self._tape.size > limit():
            raise over("its copies are")
        if not tensor.is_cpu:
            if device not in self._room:
                self._room[device] = (deep.free_memory(device) or 0) // SHARE
            self._room[device] -= size
            device = device if self._room[device] > 0 else torch.device("cpu")
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return tensor.detach().to(device, copy=True)
        return tensor.detach().to(device, copy=True)
