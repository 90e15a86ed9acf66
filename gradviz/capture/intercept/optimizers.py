"""The hooks around every optimizer's `step` and `zero_grad`.

Recording is off inside a library's `step`, except while its closure runs: those are well tried and make
many calls. It stays on inside the user's own. It is also off while gradients that were used are cleared.
The user's hooks on an optimizer count as code before and after its step.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from threading import get_ident
from types import FrameType
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, patches, streams
from gradviz.capture.compat.hooks import StandIn, is_users_own
from gradviz.capture.intercept.engine import Engine
from gradviz.capture.intercept.guard import Guard
from gradviz.capture.intercept.light import Light
from gradviz.capture.intercept.mode import Mode
from gradviz.capture.light import LightSteps
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import Sites, groups_of, parameters_in
from gradviz.capture.steps import StepWatch

T = TypeVar("T")
_is_users_step = lru_cache(maxsize=64)(is_users_own)


@dataclass(eq=False)
class StepHooks:
    """A step is known by the id of the frame that calls its hooks. One inside another is not watched."""

    _guard: Guard
    _mode: Mode
    _clock: Clock
    _outlet: Outlet
    _sites: Sites
    _engine: Engine
    _watch: StepWatch
    _light: Light | None

    def __post_init__(self) -> None:
        self._steps: StepWatch | LightSteps = self._watch
        self._handles: list[Any] = []
        self._stand_ins: list[StandIn] = []
        self._frame: int | None = None
        self._thread = get_ident()
        self._paused_at: int | None = None
        self._last_passes: dict[int, int] = {}

    def install(self) -> None:
        api.never_compile(self._before.__code__)
        api.never_compile(self._after.__code__)
        self._handles.append(register_optimizer_step_pre_hook(self._before))
        self._handles.append(register_optimizer_step_post_hook(self._after))
        patches.ZERO_GRAD.install(self._zero_grad)
        patches.RAISED.install(self._raised)

    def remove(self) -> None:
        self._paused_at = None
        self._leave()
        patches.ZERO_GRAD.uninstall(self._zero_grad)
        patches.RAISED.uninstall(self._raised)
        while self._handles:
            self._handles.pop().remove()

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling() or not self._is_watching():
            return None
        if self._mode.pass_before_capture is not None and self._follows_replay(optimizer):
            return None
        frame = sys._getframe(1)
        if self._frame is not None:
            if _is_called_from(frame, self._frame) or self._is_beside_another():
                return None
            self._leave()  # that step has raised, unnoticed
        if any(api.step_hooks(optimizer)) and self._guard.run(self._stand_in, optimizer, may_stop=False):
            return None
        return self._begin(frame, optimizer, args, kwargs)

    def _follows_replay(self, optimizer: Optimizer) -> bool:
        """With no backward in sight since its last step, its gradients come from a CUDA graph."""
        last_used = self._last_passes.get(id(optimizer))
        self._last_passes[id(optimizer)] = self._clock.last_pass
        return self._clock.last_pass in (last_used, self._mode.pass_before_capture)

    def _stand_in(self, optimizer: Optimizer) -> bool:
        """Has the step end before the user's hooks. Returns whether it is to begin after some."""
        self._restore_hooks()
        before, after = api.step_hooks(optimizer)
        if after and _are_users_own(after):
            self._stand_ins.append(StandIn(after, next(iter(after)), self._end_before))
        begins_later = bool(before and _are_users_own(before))
        if before and begins_later:
            self._stand_ins.append(StandIn(before, next(reversed(before)), self._begin_after))
        for stand_in in self._stand_ins:
            stand_in.install()
        return begins_later

    def _restore_hooks(self) -> None:
        while self._stand_ins:
            self._stand_ins[-1].remove()
            self._stand_ins.pop()

    def _begin_after(self, hook: Callable[..., Any], optimizer: Optimizer, *arguments: Any) -> Any:
        replaced = hook(optimizer, *arguments)
        if replaced is not None:
            if not isinstance(replaced, tuple) or len(replaced) != 2:  # torch will say so
                return replaced
            arguments = replaced
        is_outermost = self._frame is None and self._is_watching()
        return (is_outermost and self._begin(sys._getframe(2), optimizer, *arguments)) or replaced

    def _end_before(self, hook: Callable[..., Any], optimizer: Optimizer, *arguments: Any) -> Any:
        self._end(sys._getframe(2), optimizer)
        return hook(optimizer, *arguments)

    def _begin(
        self, frame: FrameType, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self._frame, self._thread, replaced = id(frame), get_ident(), None
        if callable(kwargs.get("closure")):
            replaced = args, {**kwargs, "closure": self._traced(kwargs["closure"], optimizer)}
        elif len(args) > 1 and callable(args[1]) and not isinstance(args[1], Module):
            replaced = (args[0], self._traced(args[1], optimizer), *args[2:]), kwargs
        self._guard.run(self._open, optimizer, replaced is None, may_stop=replaced is None)
        self._pause(optimizer)
        return replaced

    def _open(self, optimizer: Optimizer, has_gradients: bool) -> None:
        site = self._sites.current(4)[0]
        if self._clock.backward_depth and self._mode.position() is None:
            self._engine.before_unseen_step(parameters_in(groups_of(optimizer)))
        light, self._steps = self._light, self._watch
        if light is not None and light.is_resting:
            is_repeat = has_gradients and light.steps.begin_repeat(optimizer, site, self._guard.may_stop)
            self._steps = light.steps if is_repeat or light.steps.takes(optimizer) else self._watch
        else:
            is_repeat = has_gradients and self._watch.begin_repeat(optimizer, site)
        if is_repeat:
            return
        self._steps.begin(optimizer, site)
        if has_gradients:
            self._steps.use_gradients(optimizer, self._guard.may_stop)

    def _after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_dynamo_compiling():
            self._end(sys._getframe(1), optimizer)
            if self._stand_ins and self._frame is None and self._is_traced_thread():
                self._restore_hooks()

    def _end(self, frame: FrameType, optimizer: Optimizer) -> None:
        if id(frame) == self._frame:
            was_repeat = self._guard.run(self._steps.end, optimizer)
            if self._paused_at is not None:
                self._resume()
            self._frame = None
            if self._light is not None:
                self._light.after_update(bool(was_repeat) and self._steps is not self._watch)

    def _raised(self, frame: FrameType) -> None:
        if id(frame) == self._frame:
            self._guard.run(self._watch.note_failure, sys.exception(), may_stop=False)
            self._leave()

    def _leave(self) -> None:
        self._resume()
        self._steps.forget()
        self._restore_hooks()
        self._frame = None

    def _traced(self, closure: Callable[..., T], optimizer: Optimizer) -> Callable[..., T]:
        def traced_closure(*args: Any, **kwargs: Any) -> T:
            self._resume()
            self._guard.run(self._steps.before_closure, optimizer, may_stop=False)
            result = closure(*args, **kwargs)
            if self._frame is not None:
                self._guard.run(self._steps.use_gradients, optimizer, self._guard.may_stop)
                self._pause(optimizer)
            return result

        return traced_closure

    def _zero_grad(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """It reads and sets every `.grad`, and a function mode makes each of those several times dearer."""
        zero_grad = patches.ZERO_GRAD.original
        is_on = api.function_depth() and self._mode.position() is not None
        if not is_on or not self._guard.run(self._watch.may_clear_unseen, optimizer, may_stop=False):
            return zero_grad(optimizer, *args, **kwargs)
        result = self._mode.without(zero_grad, optimizer, *args, **kwargs)
        self._guard.run(self._note_cleared, may_stop=False)
        return result

    def _note_cleared(self) -> None:
        self._watch.after_unseen_clearing(self._sites.current(4)[0])

    def _pause(self, optimizer: Optimizer) -> None:
        if self._paused_at is None and api.function_depth() and not _is_users_step(type(optimizer).step):
            self._paused_at = self._mode.position()
            self._mode.remove(self._paused_at)

    def _resume(self) -> None:
        self._mode.restore(self._paused_at)
        self._paused_at = None

    def _is_watching(self) -> bool:
        if self._guard.is_active and not self._is_traced_thread():
            self._outlet.cannot_see(
                "An optimizer stepped on another thread; only the tracing thread is seen."
            )
            return False
        return self._guard.is_active and not (streams.HAS_CUDA and self._mode.is_making_graph())

    def _is_beside_another(self) -> bool:
        """Whether another device's thread is in the middle of a step, in the same backward pass."""
        return self._clock.backward_depth > 0 and self._thread != get_ident()

    def _is_traced_thread(self) -> bool:
        """A device's backward thread counts while it runs a pass for the traced one."""
        return self._clock.is_home or self._clock.join_pass()


def _is_called_from(frame: FrameType, caller: int) -> bool:
    outer = frame.f_back
    while outer is not None and id(outer) != caller:
        outer = outer.f_back
    return outer is not None


def _are_users_own(table: api.Hooks) -> bool:
    """Whether the user wrote any of these hooks, and no other trace stands in for one."""
    hooks = table.values()
    return any(map(is_users_own, hooks)) and not any(isinstance(hook, StandIn) for hook in hooks)
