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

_SIGN_AND_EXPONENT = slice(3 if sys.byteorder == "little" else 0, None, 4)


def is_surely_finite(tensor: Tensor) -> bool:
    """NaN and Inf have all their exponent bits set, and an element's top byte holds seven of those."""
    try:
        if (
            (size := tensor.nbytes) <= MAX_BYTES
            and tensor.is_contiguous()
            and (start := data_address(tensor))
        ):
            tops: bytes = _array(ctypes.c_char, size)(start)[_SIGN_AND_EXPONENT]
            return 0x7F not in tops and 0xFF not in tops
    except RuntimeError:  # sparse and opaque layouts have no such bytes
        pass
    return False


def elements(tensor: Tensor) -> list[float] | None:
    try:
        size = tensor.nbytes
        if size <= MAX_LISTED_BYTES and tensor.is_contiguous() and (start := data_address(tensor)):
            found: list[float] = _array(ctypes.c_float, size // 4)(start)[:]
            return found
    except RuntimeError:
        pass
    return None


@lru_cache(maxsize=512)
def _array(element: Any, length: int) -> Any:
    """Makes an array of just this length at an address, so that no index can leave the tensor."""
    return (element * length).from_address
