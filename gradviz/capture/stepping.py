"""The hooks around every optimizer's `step` and `zero_grad`.

Recording is off inside a library's `step`, except while its closure runs: those are well tried and make
many calls. It stays on inside the user's own. It is also off while gradients that were used are cleared.
The user's hooks on an optimizer count as code before and after its step.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradviz.capture import clearing, private
from gradviz.capture.hooks import StandIn, is_users_own
from gradviz.model.errors import Stopped

if TYPE_CHECKING:
    from gradviz.capture.tracer import Tracer

T = TypeVar("T")
_is_users_step = lru_cache(maxsize=64)(is_users_own)


class StepHooks:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._steps = tracer.steps
        self._handles: list[Any] = []
        self._stand_ins: list[StandIn] = []
        self._thread = 0
        self._paused_below: int | None = None

    def install(self) -> None:
        self._thread = threading.get_ident()
        self._handles.append(register_optimizer_step_pre_hook(self._before))
        self._handles.append(register_optimizer_step_post_hook(self._after))
        clearing.PATCH.install(self._before_clearing)

    def remove(self) -> None:
        self._paused_below = None
        clearing.PATCH.uninstall(self._before_clearing)
        self._restore_hooks()
        while self._handles:
            self._handles.pop().remove()

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling() or not self._is_watching():
            return None
        has_hooks = any(private.step_hooks(optimizer))
        if has_hooks and self._tracer.guarded(self._stand_in_for_hooks, optimizer, may_stop=False):
            return None
        return self._begin(sys._getframe(1), optimizer, args, kwargs)

    def _stand_in_for_hooks(self, optimizer: Optimizer) -> bool:
        """Has the step end before the user's hooks. Returns whether it is to begin after some."""
        self._restore_hooks()  # those of a step that raised
        before, after = private.step_hooks(optimizer)
        if after and _are_users_own(after):
            self._stand_ins.append(StandIn(after, next(iter(after)), self._end_before))
        if before and _are_users_own(before):
            self._stand_ins.append(StandIn(before, next(reversed(before)), self._begin_after))
            return True
        return False

    def _restore_hooks(self) -> None:
        while self._stand_ins:
            self._stand_ins.pop().remove()

    def _begin_after(self, hook: Callable[..., Any], optimizer: Optimizer, *arguments: Any) -> Any:
        replaced = hook(optimizer, *arguments)
        if replaced is not None:
            if not isinstance(replaced, tuple) or len(replaced) != 2:  # torch will say so
                return replaced
            arguments = replaced
        return (self._is_watching() and self._begin(sys._getframe(2), optimizer, *arguments)) or replaced

    def _end_before(self, hook: Callable[..., Any], optimizer: Optimizer, *arguments: Any) -> Any:
        if self._is_watching():
            self._end(sys._getframe(2), optimizer)
        return hook(optimizer, *arguments)

    def _begin(
        self, frame: FrameType, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        tracer = self._tracer
        if (
            len(args) == 1
            and not kwargs
            and tracer.guarded(self._steps.begin_routine, optimizer, frame, may_stop=False)
        ):
            self._paused_below = private.remove_mode(tracer.mode)
            return None
        if not tracer.guarded(tracer.begin_step, optimizer, frame, may_stop=False):
            return None
        replaced = None
        if callable(kwargs.get("closure")):
            replaced = args, {**kwargs, "closure": self._traced(kwargs["closure"], optimizer)}
        elif len(args) > 1 and callable(args[1]) and not isinstance(args[1], Module):
            replaced = (args[0], self._traced(args[1], optimizer), *args[2:]), kwargs
        else:
            self._use_gradients(optimizer)
        self._pause(optimizer)
        return replaced

    def _after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_dynamo_compiling() and self._is_watching():
            self._end(sys._getframe(1), optimizer)
            if self._stand_ins and not self._steps.in_progress:
                self._restore_hooks()

    def _end(self, frame: FrameType, optimizer: Optimizer) -> None:
        try:
            self._tracer.guarded(self._tracer.end_step, optimizer, frame)
        finally:
            if not self._steps.in_progress:
                self._resume()

    def _before_clearing(self, optimizer: Optimizer) -> Callable[[], None] | None:
        if threading.get_ident() != self._thread:
            return None
        tracer = self._tracer
        if self._paused_below is not None:
            if tracer.guarded(self._steps.abandon_if_left, sys._getframe(1), may_stop=False):
                self._resume()
            return None
        if (spent_by := tracer.leaves.spent_by) is None or spent_by() is not optimizer:
            return None
        self._paused_below = private.remove_mode(tracer.mode)
        return self._after_clearing

    def _after_clearing(self) -> None:
        self._resume()
        self._tracer.guarded(self._tracer.leaves.after_unseen_clearing, may_stop=False)

    def _traced(self, closure: Callable[..., T], optimizer: Optimizer) -> Callable[..., T]:
        def traced_closure(*args: Any, **kwargs: Any) -> T:
            self._resume()
            self._tracer.guarded(self._steps.before_closure, optimizer, may_stop=False)
            try:
                result = closure(*args, **kwargs)
            except BaseException:
                self._steps.forget()
                raise
            self._use_gradients(optimizer)
            self._pause(optimizer)
            return result

        return traced_closure

    def _use_gradients(self, optimizer: Optimizer) -> None:
        try:
            self._tracer.guarded(self._steps.use_gradients, optimizer, self._tracer.may_stop)
        except Stopped:
            self._steps.forget()
            raise

    def _pause(self, optimizer: Optimizer) -> None:
        if self._paused_below is None and not _is_users_step(type(optimizer).step):
            self._paused_below = private.remove_mode(self._tracer.mode)

    def _resume(self) -> None:
        if self._paused_below is not None:
            private.insert_mode(self._tracer.mode, self._paused_below)
            self._paused_below = None

    def _is_watching(self) -> bool:
        tracer = self._tracer
        if tracer.active and threading.get_ident() != self._thread:
            tracer.ledger.cannot_see(
                "An optimizer stepped on another thread; only the tracing thread is seen."
            )
            return False
        return tracer.active


def _are_users_own(table: private.Hooks) -> bool:
    """Whether the user wrote any of these hooks, and no other trace stands in for one."""
    hooks = table.values()
    return any(map(is_users_own, hooks)) and not any(isinstance(hook, StandIn) for hook in hooks)


for _hook in (StepHooks._before, StepHooks._after):
    private.never_compile(_hook.__code__)
