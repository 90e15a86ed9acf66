"""Judges a small tensor by its bytes, at a fraction of the cost of any torch call.

It is only for float32 CPU tensors, not of a subclass, that torch has just filled. False means unknown.
"""

import ctypes
import sys
from typing import Any

from torch import Tensor

from gradviz.capture.private import data_address

MAX_BYTES = 65_536
"""Beyond this, torch's vectorised sum is faster."""
MAX_LISTED_BYTES = 1_024

_SIGN_AND_EXPONENT = 3 if sys.byteorder == "little" else 0
# Windows on the address space copy nothing until sliced, and spare a foreign call per look.
_BYTES: Any = (ctypes.c_char * sys.maxsize).from_address(0)
_FLOATS: Any = (ctypes.c_float * (sys.maxsize // 4)).from_address(0)
_LAST_START = sys.maxsize - 2 * MAX_BYTES


def is_surely_finite(tensor: Tensor) -> bool:
    """NaN and Inf have all their exponent bits set, and an element's top byte holds seven of those."""
    try:
        size, start = tensor.nbytes, data_address(tensor)
        if size <= MAX_BYTES and 0 < start < _LAST_START and tensor.is_contiguous():
            tops: bytes = _BYTES[start + _SIGN_AND_EXPONENT : start + size : 4]
            return 0x7F not in tops and 0xFF not in tops
    except RuntimeError:  # sparse and opaque layouts have no such bytes
        pass
    return False


def elements(tensor: Tensor) -> list[float] | None:
    """The elements of a tiny tensor."""
    try:
        size, start = tensor.nbytes, data_address(tensor)
        if size <= MAX_LISTED_BYTES and 0 < start < _LAST_START and not start % 4 and tensor.is_contiguous():
            found: list[float] = _FLOATS[start // 4 : (start + size) // 4]
            return found
    except RuntimeError:
        pass
    return None
