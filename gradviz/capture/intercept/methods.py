"""Hears of the calls that steer training, and follows a checkpoint's second run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, methods
from gradviz.capture.compat.modes import OwnMode
from gradviz.capture.compat.patches import Patch
from gradviz.capture.intercept import routes
from gradviz.capture.intercept.guard import Guard
from gradviz.capture.intercept.light import Light
from gradviz.capture.intercept.routes import Route
from gradviz.capture.probes import Checkpoints, Repetition, Steering
from gradviz.capture.record import Call

Look = Callable[[Any, tuple[Any, ...]], Callable[[], None] | None]


@dataclass(eq=False)
class Methods:
    _guard: Guard
    _clock: Clock
    _steering: Steering
    _checkpoints: Checkpoints
    _light: Light | None

    def __post_init__(self) -> None:
        looks: list[tuple[Patch[methods.Listener], Look]] = [
            (methods.TRAIN, self._steering.before_switch),
            (methods.OPTIMIZER_MADE, self._steering.before_making),
            (methods.STATE_LOADED, self._steering.before_loading),
            *((patch, self._steering.before_scheduling) for patch in methods.SCHEDULER_STEPS),
        ]
        self._listeners: list[tuple[Patch[Any], Any]] = [(p, partial(self._hear, look)) for p, look in looks]
        self._listeners += [(patch, self._watch) for patch in methods.CHECKPOINTS]
        if (light := self._light) is not None:
            self._listeners.append((methods.OPTIMIZER_MADE, lambda *_: light.before_new_optimizer()))
            self._listeners.append((methods.TRAIN, light.before_switch))

    def install(self) -> None:
        for patch, listener in self._listeners:
            patch.install(listener)

    def remove(self) -> None:
        for patch, listener in self._listeners:
            patch.uninstall(listener)

    def _hear(self, look: Look, owner: Any, arguments: tuple[Any, ...]) -> Callable[[], None] | None:
        sequel = self._guard.run(look, owner, arguments, may_stop=False) if self._clock.is_home else None
        return sequel and partial(self._guard.run, sequel, may_stop=False)

    def _watch(self, function: Callable[..., Any]) -> Callable[..., Any]:
        repetition = self._guard.run(self._checkpoints.begin, may_stop=False) if self._clock.is_home else None
        if repetition is None:
            return function

        def recompute(*args: Any, **kwargs: Any) -> Any:
            if not self._guard.run(self._checkpoints.may_follow, repetition, may_stop=False):
                return function(*args, **kwargs)
            mode = _Follower(self._guard, self._checkpoints, repetition)
            try:
                mode.push()
                return function(*args, **kwargs)
            finally:  # torch ends the run by an exception, once it has all that it needs
                mode.remove()
                self._guard.run(self._checkpoints.conclude, repetition, may_stop=False)

        return recompute


@dataclass(eq=False)
class _Follower(OwnMode):
    _guard: Guard
    _checkpoints: Checkpoints
    _repetition: Repetition

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        op, route = routes.find(func)
        if op is None or route not in (None, Route.WRITE, Route.ASSERTING) or api.in_functorch():
            return func(*args, **(kwargs or {}))
        call, result = Call(func, args, kwargs or {}), None
        try:
            result = func(*args, **call.kwargs)
        finally:
            is_same = isinstance(result, Tensor) and any(result is each for each in args[:1])
            if route is Route.WRITE or not is_same:
                self._guard.run(self._checkpoints.note, self._repetition, op, call, result, may_stop=False)
        return result


api.never_compile(_Follower.__torch_function__.__code__)
