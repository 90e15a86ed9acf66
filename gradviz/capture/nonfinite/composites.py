"""Looks inside one composite operation, by running it again on copies."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradviz.capture.compat import api, repeats
from gradviz.capture.measure import layout, numbers
from gradviz.capture.record import Call
from gradviz.model.operators import Trait
from gradviz.operators import operator


class _FirstBad(api.TorchDispatchMode):
    def __init__(self, is_bad: Callable[[Tensor], Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_bad = is_bad
        self.found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        clean = self.found is None and not any(map(self._holds_bad, args))
        result = func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0].strip("_")
        first = result[0] if isinstance(result, tuple) else result
        if clean and not operator(name).has(Trait.UNINITIALISED) and self._holds_bad(first):
            self.found = name
        return result

    def _holds_bad(self, item: object) -> bool:
        return isinstance(item, Tensor) and item.is_floating_point() and bool(self._is_bad(item).any())


def first_bad_step(call: Call, nan: bool) -> str | None:
    """The name of the inner operation that first makes a NaN, or if not `nan` any non-finite value."""
    func, args, kwargs = call.func, call.args, call.kwargs
    given = [*args, *kwargs.values()]
    is_method = getattr(func, "__module__", None) is None  # those written in C are single operations
    if is_method or not repeats.is_repeatable(func) or not all(map(_is_copyable, given)):
        return None
    devices = {item.device for item in given if isinstance(item, Tensor) and not item.is_cpu}
    if any(device.type != "cuda" for device in devices):
        return None
    copies: dict[int, Tensor] = {}  # attention asks whether its query is its key

    def copy(item: Any) -> Any:
        if isinstance(item, Tensor):
            return copies.setdefault(id(item), item.detach().clone())
        return type(item)(map(copy, item)) if type(item) in (list, tuple) else item

    watcher = _FirstBad(torch.isnan if nan else lambda tensor: ~tensor.isfinite())
    try:
        with torch.random.fork_rng(list(devices)), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            positional, named = copy(args), {name: copy(item) for name, item in kwargs.items()}
            with watcher:
                func(*positional, **named)
    except numbers.UNREADABLE:
        return None
    return watcher.found


def _is_copyable(item: object) -> bool:
    """Generators and callables have state or effects that a second run would disturb."""
    if isinstance(item, list | tuple):
        return all(map(_is_copyable, item))
    if isinstance(item, Tensor):
        return not layout.has_own_dispatch(item)
    return item is None or isinstance(item, int | float | str | torch.dtype)
