"""Wraps `Optimizer.zero_grad` while a trace runs, since torch offers no hook for it.

It reads and sets every `.grad`, and a function mode makes each of those several times dearer.
"""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from gradviz.capture import private
from gradviz.capture.patches import Patch

_hooks: list[Callable[[Optimizer], Callable[[], None] | None]] = []
"""A lone hook is called before the gradients are set to None, and what it returns, afterwards."""
_torchs_own: Any = Optimizer.zero_grad


def _zero_grad(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or len(_hooks) != 1 or not all(args) or not all(kwargs.values()):
        return _torchs_own(self, *args, **kwargs)
    afterwards = _hooks[0](self)
    try:
        return _torchs_own(self, *args, **kwargs)
    finally:
        if afterwards is not None:
            afterwards()


PATCH = Patch(Optimizer, "zero_grad", _torchs_own, update_wrapper(_zero_grad, _torchs_own), _hooks)
private.never_compile(_zero_grad.__code__)
