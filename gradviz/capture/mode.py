"""The function mode through which every torch call passes, and which hands each to its watcher."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradviz import operators
from gradviz.capture import private
from gradviz.capture.finite import Call
from gradviz.capture.private import (
    dispatch_depth,
    function_depth,
    in_functorch,
    in_jit_trace,
    next_node_number,
)
from gradviz.capture.routine import Repeat
from gradviz.capture.writes import may_write
from gradviz.model.errors import Stopped
from gradviz.model.operators import Operator
from gradviz.operators import operator

if TYPE_CHECKING:
    from gradviz.capture.tracer import Tracer

MAX_ROUTES = 10_000
_TENSOR_ATTRIBUTES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_QUERIES = frozenset(
    """dim size numel stride ndimension nelement element_size storage_offset data_ptr untyped_storage
    get_device retain_grad share_memory_ _set_grad_enabled
    _is_view __len__ __repr__ __format__ __hash__ __reduce_ex__ __setstate__ __dir__ __index__ __bool__
    device _record_function_enter_new _record_function_exit _has_compatible_shallow_copy_type""".split()
)
_NO_KEYWORDS: dict[str, Any] = {}

Handler = Callable[["Mode", Operator, Call], Any]
_routes: dict[Any, tuple[Operator | None, Handler | None]] = {}


class Mode(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if kwargs is None:
            kwargs = _NO_KEYWORDS
        try:
            op, handler = _routes[func]
        except (KeyError, TypeError):
            op, handler = _route(func)
        tracer = self.tracer
        if op is None or not tracer.active:
            return func(*args, **kwargs)
        if handler is _READ_GRADIENT and not tracer.ledger.sampled and not tracer.ledger.backward_depth:
            return func(*args)
        has_company = dispatch_depth()
        if has_company or in_functorch() or in_jit_trace():
            if tracer.must_step_aside():
                return func(*args, **kwargs)
            if in_functorch():
                return self._transformed(op, Call(func, args, kwargs))
        if handler is not None:
            return handler(self, op, Call(func, args, kwargs))
        if op.in_place or (kwargs and may_write(op, kwargs)):
            return self._write(op, Call(func, args, kwargs))
        first_node = next_node_number()
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            tracer.guarded(tracer.note_refusal, op, Call(func, args, kwargs), error, [])
            raise
        # With no other mode and no subclass to hide from, the usual call needs no more guard than this.
        if (
            op.operands is None
            and not op.fills
            and type(result) is Tensor
            and not has_company
            and not function_depth()
        ):
            try:
                if tracer.recorder.record_usual(op, func, args, kwargs, result, first_node):
                    return result
            except Exception as fault:
                tracer.fail(fault)
        tracer.guarded(tracer.recorder.record, op, Call(func, args, kwargs), result, first_node)
        return result

    def _transformed(self, op: Operator, call: Call) -> Any:
        first_node = next_node_number()
        result = call.func(*call.args, **call.kwargs)
        self.tracer.guarded(self.tracer.transforms.note, op, call, result, first_node)
        return result

    def _write(self, op: Operator, call: Call) -> Any:
        tracer = self.tracer
        targets, inputs = tracer.guarded(tracer.prepare_write, op, call) or ([], ())
        clock = next_node_number()
        try:
            result = call.func(*call.args, **call.kwargs)
        except Exception as error:
            tracer.guarded(tracer.note_refusal, op, call, error, targets)
            raise
        tracer.guarded(tracer.recorder.record_write, op, call, targets, inputs, result, clock)
        return result

    def _backward(self, op: Operator, call: Call) -> Any:
        tracer, watch = self.tracer, self.tracer.backward
        if (
            tracer.routine.is_simple
            and call.func is Tensor.backward
            and (repeat := tracer.guarded(tracer.routine.admit, call))
        ):
            return self._routine_backward(call, repeat)
        running = tracer.guarded(watch.begin, call, op is not operators.AUTOGRAD_GRAD)
        if running is None:
            return call.func(*call.args, **call.kwargs)
        try:
            try:
                result = call.func(*call.args, **call.kwargs)
            finally:
                watch.release(running)
        except Stopped:
            raise
        except Exception as error:
            tracer.guarded(watch.end, running, None, error, may_stop=False)
            raise
        else:
            tracer.guarded(watch.end, running, result, None)
        finally:
            del running  # a traceback would keep the whole graph alive through it
        return result

    def _routine_backward(self, call: Call, repeat: Repeat) -> None:
        tracer = self.tracer
        try:
            call.func(*call.args, **call.kwargs)
        except Stopped:
            raise
        except Exception as error:
            tracer.guarded(tracer.backward.review, call, error, may_stop=False)
            raise
        if not tracer.guarded(tracer.routine.confirm, repeat):
            tracer.guarded(tracer.backward.review, call, None)

    def _export(self, op: Operator, call: Call) -> Any:
        tracer = self.tracer
        try:
            result = call.func(*call.args, **call.kwargs)
        except Exception as error:
            tracer.guarded(tracer.note_refusal, op, call, error, [])
            raise
        tracer.guarded(tracer.attributes.exported, op, call.args[0])
        return result

    def _read_gradient(self, op: Operator, call: Call) -> Any:
        tracer, gradient = self.tracer, call.func(*call.args)
        if gradient is not None and tracer.ledger.backward_depth:
            tracer.guarded(tracer.tensor_hooks.gradient_read, call.args[0], gradient)
        if gradient is not None and tracer.ledger.sampled:
            tracer.guarded(tracer.attributes.gradient_read, call.args[0], gradient, sys._getframe(1).f_back)
        return gradient

    def _set_gradient(self, op: Operator, call: Call) -> Any:
        tracer, args = self.tracer, call.args
        is_cleared = len(args) < 2 or args[1] is None
        is_reworked = not is_cleared and tracer.guarded(tracer.leaves.is_reworked, *args)
        call.func(*args)
        tracer.guarded(tracer.leaves.gradient_set, args[0], is_cleared, bool(is_reworked))

    def _register_hook(self, op: Operator, call: Call) -> Any:
        handle = call.func(*call.args, **call.kwargs)
        self.tracer.guarded(self.tracer.tensor_hooks.note_registered, call.args[0], may_stop=False)
        return handle

    def _assign(self, op: Operator, call: Call) -> Any:
        """Setting `.data` or `.requires_grad`, and the methods that do the latter."""
        tracer = self.tracer
        before = tracer.guarded(tracer.attributes.before, op, call)
        try:
            result = call.func(*call.args, **call.kwargs)
        except Exception as error:
            tracer.guarded(tracer.note_refusal, op, call, error, [])
            raise
        if before is not None:
            tracer.guarded(tracer.attributes.after, op, call, before)
        return result


_READ_GRADIENT = Mode._read_gradient
private.never_compile(Mode.__torch_function__.__code__)


def _route(func: Any) -> tuple[Operator | None, Handler | None]:
    route = _choose_route(func)
    if len(_routes) < MAX_ROUTES and getattr(type(func), "__hash__", None) is not None:
        _routes[func] = route
    return route


def _choose_route(func: Any) -> tuple[Operator | None, Handler | None]:
    name = str(getattr(func, "__name__", "call")).partition(".")[0]
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", "")
        if name == "__get__" and attribute == "grad":
            return operators.GRADIENT, Mode._read_gradient
        if name == "__get__":
            return operator(attribute) if attribute in _TENSOR_ATTRIBUTES else None, None
        if attribute == "data":
            return operators.SET_DATA, Mode._assign
        if attribute == "grad":
            return operators.GRADIENT, Mode._set_gradient
        return (operator(attribute), Mode._assign) if attribute == "requires_grad" else (None, None)
    if func is Tensor.backward or func is torch.autograd.backward:
        return operator("backward"), Mode._backward
    if func is torch.autograd.grad:
        return operators.AUTOGRAD_GRAD, Mode._backward
    if name in _QUERIES or name.startswith("is_"):
        return None, None
    op = operator(name)
    if name in ("register_hook", "register_post_accumulate_grad_hook"):
        return op, Mode._register_hook
    if op.family in ("requires_grad", "detach") and op.in_place:
        return op, Mode._assign
    return op, Mode._export if op.family in operators.TO_PYTHON else None
