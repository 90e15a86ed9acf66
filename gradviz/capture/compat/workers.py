"""Announces the work that is handed to other threads, and the copies that `nn.DataParallel` makes for it."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import update_wrapper
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import comm

from gradviz.capture.compat.patches import Patch

Work = Callable[..., Any]
Employer = Callable[[Work, list[Any]], Work]
"""Is given a function and its arguments, and returns the function for the other thread to call."""
Copies = list[tuple[list[Tensor], Tensor]]
"""Tensors that torch made out of any mode's sight, each after those that it was put together from."""


def _start(self: threading.Thread) -> None:
    state = vars(self)
    args, kwargs = state.get("_args"), state.get("_kwargs")
    is_of_a_pool = sys._getframe(1).f_globals.get("__name__") == ThreadPoolExecutor.__module__
    if state.get("_target") is not None and type(args) in (tuple, list) and type(kwargs) is dict:
        for employ in () if is_of_a_pool else THREAD_START.listeners.copy():
            state["_target"] = employ(state["_target"], [*state["_args"], *kwargs.values()])
    THREAD_START.original(self)


def _submit(self: ThreadPoolExecutor, fn: Work, /, *args: Any, **kwargs: Any) -> Any:
    for employ in POOL_SUBMIT.listeners.copy():
        fn = employ(fn, [*args, *kwargs.values()])
    return POOL_SUBMIT.original(self, fn, *args, **kwargs)


THREAD_START: Patch[Employer] = Patch(
    threading.Thread, "start", update_wrapper(_start, threading.Thread.start)
)
POOL_SUBMIT: Patch[Employer] = Patch(
    ThreadPoolExecutor, "submit", update_wrapper(_submit, vars(ThreadPoolExecutor)["submit"])
)


def _replicate(self: Module) -> Any:
    replica = REPLICATE.original(self)
    for listener in REPLICATE.listeners:
        listener(replica, self)
    return replica


REPLICATE: Patch[Callable[[Module, Module], None]] = Patch(Module, "_replicate_for_data_parallel", _replicate)


def _copying(name: str, pair_up: Callable[[Any, Any], Copies]) -> Patch[Callable[[Copies], None]]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        result = patch.original(*args, **kwargs)
        for listener in patch.listeners if args and isinstance(args[0], Tensor | tuple | list) else ():
            listener(pair_up(args[0], result))
        return result

    patch: Patch[Callable[[Copies], None]] = Patch(comm, name, stand_in)
    return patch


COPYING = (
    _copying("scatter", lambda whole, shares: [([whole], share) for share in shares]),
    _copying("gather", lambda shares, whole: [([*shares], whole)]),
    _copying(
        "broadcast_coalesced",
        lambda given, sets: [([own], copy) for each in sets for own, copy in zip(given, each, strict=False)],
    ),
)
