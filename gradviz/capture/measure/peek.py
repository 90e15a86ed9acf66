"""Reads a tiny tensor's own bytes, at a fraction of the cost of any torch call.

It is only for float32 CPU tensors, not of a subclass, that torch has just filled.
"""

import ctypes
import sys
from functools import lru_cache
from typing import Any

from torch import Tensor

from gradviz.capture.compat.api import data_address

MAX_BYTES = 65_536
"""Beyond this a sum is faster, even though its code has left the processor's cache."""
MAX_LISTED_BYTES = 1_024
MAX_SIZES = 512

_SIGN_AND_EXPONENT = slice(3 if sys.byteorder == "little" else 0, None, 4)
_bytes: dict[int, Any] = {}
"""Each makes an array of just that length at an address, so that no index can leave the tensor."""


def is_surely_finite(tensor: Tensor) -> bool:
    """NaN and Inf have all their exponent bits set, and an element's top byte holds seven of those."""
    try:
        if (
            (size := tensor.nbytes) <= MAX_BYTES
            and tensor.is_contiguous()
            and (start := data_address(tensor))
        ):
            tops: bytes = (_bytes.get(size) or _new_bytes(size))(start)[_SIGN_AND_EXPONENT]
            return 0x7F not in tops and 0xFF not in tops
    except RuntimeError:  # sparse and opaque layouts have no such bytes
        pass
    return False


def elements(tensor: Tensor) -> list[float] | None:
    try:
        size = tensor.nbytes
        if size <= MAX_LISTED_BYTES and tensor.is_contiguous() and (start := data_address(tensor)):
            found: list[float] = _floats(size // 4)(start)[:]
            return found
    except RuntimeError:
        pass
    return None


def _new_bytes(size: int) -> Any:
    if len(_bytes) >= MAX_SIZES:
        _bytes.clear()
    found = _bytes[size] = (ctypes.c_char * size).from_address
    return found


@lru_cache(maxsize=MAX_SIZES)
def _floats(length: int) -> Any:
    return (ctypes.c_float * length).from_address
