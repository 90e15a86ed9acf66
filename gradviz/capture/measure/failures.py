"""Tells why a look at a tensor failed, and lets the running traces know of the checks that were lost."""

import re
from collections.abc import Callable

import torch

NO_MEMORY = "Some checks were skipped, because there was no memory for them."
DEVICE_FAILED = "The device failed, and the checks that had not been read from it were lost."

_FULL = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough)|(backend|error:) out of memory|_ALLOC_FAILED"
)
_FAILED = re.compile(r"device-side assert|illegal memory access|unspecified launch failure")

_listeners: list[Callable[[str], None]] = []


def tell(listener: Callable[[str], None]) -> None:
    """It will be given sentences for a trace's blind spots."""
    _listeners.append(listener)


def stop_telling(listener: Callable[[str], None]) -> None:
    if listener in _listeners:
        _listeners.remove(listener)


def is_out_of_memory(error: BaseException | None) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and _FULL.search(str(error)) is not None
    )


def note(error: Exception) -> None:
    """Other errors mean that a kind of tensor has no such number, which those who ask allow for."""
    sentence = NO_MEMORY if is_out_of_memory(error) else DEVICE_FAILED if _FAILED.search(str(error)) else None
    for listener in _listeners.copy() if sentence else ():
        listener(str(sentence))
