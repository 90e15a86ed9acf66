"""The hooks around every optimizer's `step` and `zero_grad`.

Recording is off inside a library's `step`, except while its closure runs: those are well tried and make
many calls. It stays on inside the user's own. It is also off while gradients that were used are cleared.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradviz.capture import clearing, private
from gradviz.model.errors import Stopped
from gradviz.source import documents

if TYPE_CHECKING:
    from gradviz.capture.tracer import Tracer

T = TypeVar("T")


class StepHooks:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._steps = tracer.steps
        self._handles: list[Any] = []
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
        while self._handles:
            self._handles.pop().remove()

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling() or not self._is_watching():
            return None
        tracer, frame = self._tracer, sys._getframe(1)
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
        if is_dynamo_compiling() or not self._is_watching():
            return
        try:
            self._tracer.guarded(self._tracer.end_step, optimizer, sys._getframe(1))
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
        if self._paused_below is None and not _is_users_own(type(optimizer).step):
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


@lru_cache(maxsize=64)
def _is_users_own(step: Callable[..., Any]) -> bool:
    code = getattr(inspect.unwrap(step), "__code__", None)
    return code is not None and not documents.is_library(code.co_filename)


for _hook in (StepHooks._before, StepHooks._after):
    private.never_compile(_hook.__code__)
