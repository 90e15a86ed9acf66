"""Announces the calls that steer training and touch no tensor: modes, schedulers, optimizers, checkpoints."""

import threading
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import torch.utils.checkpoint as checkpoints
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer, lr_scheduler

from gradviz.capture.compat.patches import Patch

Listener = Callable[[Any, tuple[Any, ...]], Callable[[], None] | None]
"""Is given the object and the arguments before the call, and returns what is to follow it."""
Watcher = Callable[[Callable[..., Any]], Callable[..., Any]]
"""Is given a function as it is checkpointed, and returns the one to recompute with."""
DROPOUT = nn.modules.dropout._DropoutNd
BATCH_NORM = nn.modules.batchnorm._BatchNorm


def _announced(owner: type, name: str, inside: threading.local) -> Patch[Listener]:
    """Only the outermost of the calls that share `inside` is announced."""

    def stand_in(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or getattr(inside, "call", False):
            return patch.original(self, *args, **kwargs)
        sequels = [listener(self, (*args, *kwargs.values())) for listener in patch.listeners]
        try:
            inside.call = True
            result = patch.original(self, *args, **kwargs)
        finally:
            inside.call = False
        for sequel in filter(None, sequels):
            sequel()
        return result

    patch: Patch[Listener] = Patch(owner, name, update_wrapper(stand_in, getattr(owner, name)))
    return patch


TRAIN = _announced(nn.Module, "train", threading.local())
OPTIMIZER_MADE = _announced(Optimizer, "__init__", threading.local())
STATE_LOADED = _announced(Optimizer, "load_state_dict", threading.local())
_scheduling = threading.local()
SCHEDULER_STEPS = [
    _announced(each, "step", _scheduling)
    for each in dict.fromkeys(vars(lr_scheduler).get(name) for name in lr_scheduler.__all__)
    if isinstance(each, type) and "step" in vars(each)
]


def _watched(patch: Patch[Watcher], function: Callable[..., Any]) -> Callable[..., Any]:
    for watch in () if is_dynamo_compiling() else patch.listeners:
        function = watch(function)
    return function


def _generate(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _GENERATOR.original(_watched(_GENERATOR, function), *args, **kwargs)


def _forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
    watched = _watched(_REENTRANT, function)
    result = _REENTRANT.original(ctx, function, *args)
    ctx.run_function = watched
    return result


_NAME = "_checkpoint_without_reentrant_generator"  # in newer releases, only a way into the real one
_GENERATOR: Patch[Watcher] = Patch(
    checkpoints, f"{_NAME}_impl" if hasattr(checkpoints, f"{_NAME}_impl") else _NAME, _generate
)
_REENTRANT: Patch[Watcher] = Patch(
    checkpoints.CheckpointFunction,
    "forward",
    update_wrapper(_forward, checkpoints.CheckpointFunction.forward),
)
CHECKPOINTS = (_GENERATOR, _REENTRANT)
