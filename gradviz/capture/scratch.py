"""What a verification's scratch process needs from torch."""

import random
import sys

import torch

from gradviz.capture.compat.files import FILE_FUNCTIONS as FILE_FUNCTIONS
from gradviz.capture.measure import layout, numbers


def seed() -> None:
    """Gives code that sets no seed the same numbers with the fix as without it."""
    random.seed(0)
    torch.manual_seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)


def has_gradient(tensor: object) -> bool:
    """Whether `.grad` is finite and not all zero."""
    gradient = tensor.grad if isinstance(tensor, torch.Tensor) else None
    norm = None if gradient is None else numbers.norms([gradient])[0]
    return norm is not None and 0 < norm < float("inf")


def fingerprint(tensor: object) -> float | None:
    """A number that changes when the tensor does. Random weights keep changes from cancelling out."""
    plain = layout.dense(tensor) if isinstance(tensor, torch.Tensor) else None
    if plain is None:
        return None
    flat = plain.cpu().reshape(-1)
    generator = torch.Generator().manual_seed(0)
    weights = torch.rand(min(len(flat), 2**16), generator=generator, dtype=torch.float64, device="cpu")
    return sum(float(part.double() @ weights[: len(part)]) for part in flat.split(2**16))
