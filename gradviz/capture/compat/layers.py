"""Lets transformer layers take their inference fast path, which any function mode would turn off."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Runner = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_CLASSES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_runners: list[Runner] = []
_changing = threading.RLock()


def _call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    call = nn.Module.__call__
    if not torch.compiler.is_dynamo_compiling() and _runners and _may_be_fast(self, args):
        return _run(list(_runners), self, args, kwargs)
    return call(self, *args, **kwargs)


def _run(runners: list[Runner], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not runners:
        return nn.Module.__call__(module, *args, **kwargs)
    return runners[-1](module, lambda *args, **kwargs: _run(runners[:-1], module, args, kwargs), args, kwargs)


def _may_be_fast(module: nn.Module, args: tuple[Any, ...]) -> bool:
    if module.training:
        return False
    if not torch.is_grad_enabled():
        return True
    if any(isinstance(item, torch.Tensor) and item.requires_grad for item in args[:1]):
        return False
    return not all(parameter.requires_grad for parameter in module.parameters())


def install(runner: Runner) -> None:
    """Has `runner` make these layers' calls, whenever they might be fast, until it is uninstalled.

    A global module hook would slow every module down, and make `torch.compile` warn.
    """
    with _changing:
        _runners.append(runner)
        for layer in _CLASSES:
            if "__call__" not in vars(layer):
                layer.__call__ = _call  # type: ignore[method-assign]


def uninstall(runner: Runner) -> None:
    with _changing:
        if runner in _runners:
            _runners.remove(runner)
        for layer in _CLASSES:
            if not _runners and vars(layer).get("__call__") is _call:
                del layer.__call__
