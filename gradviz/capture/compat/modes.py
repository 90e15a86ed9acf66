"""Moves a function mode on and off torch's stack. An interrupt at any point leaves the stack whole."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, handle_torch_function

from gradviz.capture.compat.api import function_depth, mode_at, modes_are_on, pop_mode, push_mode
from gradviz.capture.compat.patches import Patch

_DISPATCHERS = "torch._tensor torch.nn.functional torch.functional torch.autograd"
"""The modules whose functions are written in Python, and hand their calls to modes themselves."""

T = TypeVar("T")
Below = list[TorchFunctionMode]


class OwnMode(TorchFunctionMode):
    """A mode of gradviz's. It needs no list of its arguments' types."""

    __torch_function__: Any

    def push(self) -> None:  # type: ignore[override]
        push_mode(self)

    def position(self) -> int | None:
        """Its place on this thread's stack, from the bottom."""
        index = function_depth() - 1
        while index >= 0 and mode_at(index) is not self:
            index -= 1
        return None if index < 0 else index

    def remove(self, position: int | None = None) -> None:
        position = self.position() if position is None else position
        if position == function_depth() - 1:
            pop_mode()
        elif position is not None:
            modes = _stack()
            _arrange([*modes[:position], *modes[position + 1 :]])

    def restore(self, position: int | None) -> None:
        """Puts it back where it was. Doing so twice is harmless."""
        if position is None:
            return
        if not function_depth():
            push_mode(self)
        elif self.position() is None:
            modes = _stack()
            _arrange([*modes[:position], self, *modes[position:]])

    def without(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Makes a call while it is off the stack."""
        position = self.position()
        try:
            self.remove(position)
            result = function(*args, **kwargs)
            self.restore(position)
        except BaseException:
            self.restore(position)
            raise
        return result

    def below(self) -> Below | None:
        """The modes beneath it, if it is on the stack."""
        return None if (position := self.position()) is None else _stack()[:position]

    def restore_above(self, below: Below) -> None:
        """Puts it beneath the modes that have come since, each of which will pop the top one.

        Torch keeps that of `set_default_device` at the very bottom.
        """
        default = getattr(getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None), "device_context", None)
        self.restore(sum(mode is default or mode in below for mode in _stack()))


def is_inside_a_mode() -> bool:
    return any(frame.f_code.co_name == "__torch_function__" for frame, _ in walk_stack(sys._getframe()))


@contextmanager
def only_own() -> Iterator[None]:
    """Takes everyone else's modes off the stack for a while."""
    modes = _stack()
    try:
        _arrange([mode for mode in modes if isinstance(mode, OwnMode)])
        yield
    finally:
        _arrange(modes)


def _stack() -> list[TorchFunctionMode]:
    return [mode_at(index) for index in range(function_depth())]


def _arrange(modes: list[TorchFunctionMode]) -> None:
    try:
        while function_depth():
            pop_mode()
        for mode in modes:
            push_mode(mode)
    except KeyboardInterrupt:
        _arrange(modes)
        raise


def _hand_over(public_api: Any, relevant_args: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch's own way loses the mode if an interrupt comes just after it is taken off the stack."""
    if not is_dynamo_compiling() and modes_are_on():
        top = function_depth() - 1
        if isinstance(mode := mode_at(top), OwnMode):
            try:
                pop_mode()
                result = mode.__torch_function__(public_api, (), args, kwargs)
                push_mode(mode)
            except BaseException:
                if function_depth() == top:
                    push_mode(mode)
                raise
            if result is not NotImplemented:
                return result
    return handle_torch_function(public_api, relevant_args, *args, **kwargs)


HAND_OVERS = [
    Patch[object](importlib.import_module(name), "handle_torch_function", _hand_over)
    for name in _DISPATCHERS.split()
]
