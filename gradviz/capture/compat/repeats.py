"""Which of the functions that reach the mode can be called a second time with no other effect."""

from typing import Any

_WITH_EFFECTS = ("torch.distributed", "torch._ops", "torch._higher_order_ops")
"""Calling one of these again could wait for other ranks, or run anyone's code."""
_PURE_OPERATORS = ("torch._ops.aten", "torch._ops.torchvision")


def module_of(func: Any) -> str:
    """Torch's own methods and attributes, which are written in C, name no module."""
    return getattr(func, "__module__", None) or "torch"


def is_repeatable(func: Any) -> bool:
    module = module_of(func)
    is_torchs = module.partition(".")[0] == "torch" and not module.startswith(_WITH_EFFECTS)
    return is_torchs or module in _PURE_OPERATORS
