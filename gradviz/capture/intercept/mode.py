"""The function mode through which every torch call passes."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, streams
from gradviz.capture.compat.api import BATCH_NORM, dispatch_depth, function_depth, in_functorch, in_jit_trace
from gradviz.capture.compat.modes import OwnMode
from gradviz.capture.intercept import routes
from gradviz.capture.intercept.calls import Calls
from gradviz.capture.intercept.guard import Guard
from gradviz.capture.intercept.routes import Route
from gradviz.capture.nonfinite import TransformWatch
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import Call, asks_to_write
from gradviz.capture.schedule import Schedule
from gradviz.model.operators import Operator
from gradviz.operators import AUTOGRAD_GRAD

Handler = Callable[[Operator, Call], Any]
"""Makes the call, and returns its result."""

_NO_KEYWORDS: dict[str, Any] = {}
_ROUTES = routes.known
_READ_GRADIENT, _WRITE, _ASSERTING = Route.READ_GRADIENT, Route.WRITE, Route.ASSERTING


@dataclass(eq=False)
class Mode(OwnMode):
    """`pass_before_capture` is when the last backward had ended, if one has since gone into a CUDA graph.

    While other threads are being recorded too, `in_company` makes the calls.
    """

    _guard: Guard
    _clock: Clock
    _schedule: Schedule
    _outlet: Outlet
    _calls: Calls
    _transforms: TransformWatch

    def __post_init__(self) -> None:
        self._handlers: dict[Route, Handler] = {}
        self.pass_before_capture: int | None = None
        self.in_company: Callable[[Operator, Route | None, Call], Any] | None = None

    def connect(self, handlers: dict[Route, Handler]) -> None:
        self._handlers = handlers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if kwargs is None:
            kwargs = _NO_KEYWORDS
        try:
            op, route = _ROUTES[func]
        except (KeyError, TypeError):
            op, route = routes.find(func)
        guard, clock = self._guard, self._clock
        if op is None or not guard.is_active:
            return func(*args, **kwargs)
        if route is _READ_GRADIENT and not self._schedule.is_close and not clock.backward_depth:
            return func(*args)
        # BatchNorm's only write is to its count of batches, which no graph saves.
        if route is _WRITE and sys._getframe(1).f_code is BATCH_NORM and self._schedule.takes.unseen_counting:
            return func(*args, **kwargs)
        if streams.HAS_CUDA and self.is_making_graph():
            if route is Route.BACKWARD and op is not AUTOGRAD_GRAD:
                self.pass_before_capture = clock.last_pass
            return func(*args, **kwargs)
        has_company = dispatch_depth()
        if has_company or in_functorch() or in_jit_trace():
            if self._must_step_aside():
                return func(*args, **kwargs)
            if in_functorch():
                return self._transformed(op, Call(func, args, kwargs))
        if self.in_company is not None:
            return self.in_company(op, route, Call(func, args, kwargs))
        if route is _ASSERTING:
            guard.run(self._calls.before_assert, op, Call(func, args, kwargs))
            route = Route.WRITE if op.in_place else None
        if route is not None or (kwargs and asks_to_write(op, kwargs)):
            return self._handlers[route or Route.WRITE](op, Call(func, args, kwargs))
        began = clock.now()
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except Exception as error:
            guard.run(self._calls.note_failure, op, Call(func, args, kwargs), error, [])
            raise
        # With no other mode and no subclass to hide from, the usual call needs no more guard than this.
        if type(result) is Tensor and not has_company and not function_depth():
            try:
                if self._calls.record_usual(op, func, args, kwargs, result, began):
                    return result
            except Exception as fault:
                guard.fail(fault)
        guard.run(self._calls.record, op, Call(func, args, kwargs), result, began)
        return result

    def run_hook(self, table: int, hook: Callable[..., Any], gradient: Any) -> Any:
        """Runs a tensor's hook that the user wrote, from the table with this id."""
        return hook(gradient)

    def is_making_graph(self) -> bool:
        """A CUDA graph would take in gradviz's checks and replay them, and a read would break its capture."""
        if streams.is_making_graph():
            self._outlet.cannot_see("What runs in a CUDA graph was not seen.")
            return True
        return False

    def _must_step_aside(self) -> bool:
        if in_jit_trace() or api.in_graph_capture():
            self._outlet.cannot_see(
                "What runs while torch itself traces or compiles a function was not seen."
            )
            return True
        return in_functorch() and not api.CAN_UNWRAP

    def _transformed(self, op: Operator, call: Call) -> Any:
        began = self._clock.now()
        result = call.func(*call.args, **call.kwargs)
        self._guard.run(self._transforms.note, op, call, result, began)
        return result


api.never_compile(Mode.__torch_function__.__code__)
