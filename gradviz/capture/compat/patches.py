"""Stands functions in for torch's and Python's where they offer no hook, while any trace runs."""

import inspect
import sys
import warnings
from collections.abc import Callable
from functools import update_wrapper
from types import FrameType
from typing import Any, Generic, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from gradviz.capture.compat import api

Listener = TypeVar("Listener")
REPLAY_THREAD = "gradviz replay"


class Patch(Generic[Listener]):
    """If another library has replaced the same function, before or since, its version is left in place."""

    def __init__(self, owner: object, name: str, stand_in: Callable[..., Any]) -> None:
        self._owner, self._name, self._stand_in = owner, name, stand_in
        self.original: Any = getattr(owner, name, None)
        if self.original is None:
            api.missing.append(f"This torch has no `{name}`, so the calls that went through it are not seen.")
        self._is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        self.listeners: list[Listener] = []
        api.never_compile(stand_in.__code__)

    def install(self, listener: Listener) -> None:
        self.listeners.append(listener)
        if self.original is not None and getattr(self._owner, self._name) is self.original:
            self._set(self._stand_in)

    def uninstall(self, listener: Listener) -> None:
        if listener in self.listeners:
            self.listeners.remove(listener)
        if not self.listeners and getattr(self._owner, self._name, None) is self._stand_in:
            self._set(self.original)

    def _set(self, function: Callable[..., Any]) -> None:
        setattr(self._owner, self._name, staticmethod(function) if self._is_static else function)


def _zero_grad(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
    listeners = ZERO_GRAD.listeners
    if is_dynamo_compiling() or len(listeners) != 1 or not all(args) or not all(kwargs.values()):
        return ZERO_GRAD.original(self, *args, **kwargs)
    return listeners[0](self, args, kwargs)


ZERO_GRAD: Patch[Callable[[Optimizer, Any, Any], Any]] = Patch(
    Optimizer, "zero_grad", update_wrapper(_zero_grad, Optimizer.zero_grad)
)
"""A lone listener makes the call, if it sets the gradients to None."""


def _of_clipping(name: str) -> Patch[Callable[..., Any]]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or kwargs or len(patch.listeners) != 1:
            return patch.original(*args, **kwargs)
        return patch.listeners[0](*args)

    patch: Patch[Callable[..., Any]] = Patch(clip_grad, name, stand_in)
    return patch


TOTAL_NORM, SCALE_GRADIENTS = _of_clipping("_get_total_norm"), _of_clipping("_clip_grads_with_norm_")
"""The two halves of `clip_grad_norm_`, which programs import by name. A lone listener makes the call."""


def _leave_block(self: Any, exc_type: Any, exc_value: Any, traceback: Any) -> Any:
    if exc_type is not None:
        for listener in RAISED.listeners:
            listener(sys._getframe(1))
    return RAISED.original(self, exc_type, exc_value, traceback)


_BLOCK = torch.autograd.profiler.record_function
RAISED: Patch[Callable[[FrameType], None]] = Patch(
    _BLOCK, "__exit__", update_wrapper(_leave_block, _BLOCK.__exit__)
)
"""An optimizer's step runs in a profiler block, whose end is the only sign that the step has raised."""


def _run_engine(outputs: Any, *args: Any, **kwargs: Any) -> Any:
    sequels = []
    for listener in ENGINE.listeners:
        if sequel := listener(outputs, kwargs.get("accumulate_grad", False)):
            sequels.append(sequel)
    has_succeeded = False
    try:
        result = ENGINE.original(outputs, *args, **kwargs)
        has_succeeded = True
        return result
    finally:
        while sequels:
            sequels.pop()(has_succeeded)


ENGINE: Patch[Callable[[Any, bool], Callable[[bool], None] | None]] = Patch(
    torch.autograd, "_engine_run_backward", _run_engine
)
"""Every backward pass starts here, on any thread, whether a mode saw it or not.

A listener is given the roots, and whether the pass adds to `.grad`. What it returns is called afterwards.
"""


def _show_warning(message: warnings.WarningMessage) -> None:
    if not WARNING.listeners or not WARNING.listeners[-1](message, sys._getframe(1)):
        WARNING.original(message)


WARNING: Patch[Callable[[warnings.WarningMessage, FrameType], bool]] = Patch(
    warnings, "_showwarnmsg", _show_warning
)
"""A listener is given the frame that warned, and returns whether it has dealt with the warning."""
