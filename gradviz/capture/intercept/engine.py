"""Calls of `backward` and `autograd.grad`: those that come through the mode, and those that do not."""

import gc
import threading
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from gradviz import operators
from gradviz.capture.backward import Closing, Opening, Repeat, Repeats, Request, Running
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, patches
from gradviz.capture.intercept.guard import Guard
from gradviz.capture.intercept.inside import Inside
from gradviz.capture.intercept.light import Light, Sequel
from gradviz.capture.probes import MemoryWatch, is_out_of_memory
from gradviz.capture.record import Call, Sites
from gradviz.model.errors import Stopped
from gradviz.model.operators import Operator


class _Open(Struct):
    running: Running
    handles: list[Any] = []
    has_hooks: bool = False


@dataclass(eq=False)
class Engine:
    _guard: Guard
    _clock: Clock
    _sites: Sites
    _opening: Opening
    _closing: Closing
    _repeats: Repeats
    _inside: Inside
    _memory: MemoryWatch
    _light: Light | None

    def __post_init__(self) -> None:
        self._open: list[_Open] = []
        self._is_expected = False
        self._owes_collector = False
        self.unseen_calls = 0

    def backward(self, op: Operator, call: Call) -> Any:
        depth = len(self._open)
        try:
            self._is_expected = True
            if self._repeats.is_open and (repeat := self._guard.run(self._admit, call)):
                return self._let_by(call, repeat)
            return self._watch(call, op is not operators.AUTOGRAD_GRAD, depth)
        except BaseException:  # an interrupt can come at any point, and the user's code may go on
            self._is_expected = False
            self.unwind(depth)
            raise

    def register_hook(self, op: Operator, call: Call) -> Any:
        handle = call.func(*call.args, **call.kwargs)
        if self._guard.run(self._inside.note_registered, call.args[0], may_stop=False):
            self._guard.run(self._repeats.give_up, may_stop=False)
        return handle

    def note_gradient_read(self, tensor: Tensor, gradient: Tensor) -> None:
        if self._open and self._open[-1].has_hooks:
            self._inside.note_gradient_read(self._open[-1].running, tensor, gradient)

    def before_unseen_step(self, parameters: list[Tensor]) -> None:
        if self._open:
            self._inside.before_unseen_step(self._open[-1].running, parameters)

    def note_started(self, outputs: Any, accumulates: bool) -> Sequel | None:
        """Torch's engine is about to run a pass, on any thread."""
        if self._is_expected and self._clock.is_home:
            self._is_expected = False
        elif self._guard.is_active and not _is_part_of_something_else():
            if self._light is not None and self._light.is_resting and self._clock.is_home:
                return self._light.around_pass(outputs, accumulates)
            self.unseen_calls += threading.current_thread().name != patches.REPLAY_THREAD
        return None

    def unwind(self, depth: int = 0) -> None:
        """Removes the hooks of all passes deeper than this. It cannot fail, and can be repeated."""
        self._resume_collector()
        while len(self._open) > depth:
            handles = self._open[-1].handles
            while handles:
                handles[-1].remove()
                handles.pop()
            self._open.pop()
        self._clock.set_backward_depth(len(self._open))

    def _admit(self, call: Call) -> Repeat | None:
        for option in call.kwargs.values():
            if option is not None and option is not False:
                return None
        is_plain = call.func is Tensor.backward
        return self._repeats.admit(call.args[0], self._sites.current(4)[0]) if is_plain else None

    def _let_by(self, call: Call, repeat: Repeat) -> None:
        try:
            call.func(*call.args, **call.kwargs)
        except Stopped:
            raise
        except Exception as error:
            self._guard.run(self._review, call, error, may_stop=False)
            raise
        if not self._guard.run(self._repeats.confirm, repeat):
            self._guard.run(self._review, call, None)

    def _review(self, call: Call, error: Exception | None) -> None:
        running = self._opening.open(Request.of(call, True), self._sites.current()[0], has_run=True)
        self._close(_Open(running), None, error)

    def _watch(self, call: Call, accumulates: bool, depth: int) -> Any:
        self._pause_collector()
        opened = self._guard.run(self._begin, call, accumulates)
        self._resume_collector()
        try:
            result = call.func(*call.args, **call.kwargs)
        except Stopped:
            raise
        except Exception as error:
            self.unwind(depth)
            self._guard.run(self._close, opened, None, error, may_stop=False)
            raise
        else:
            self._is_expected = False
            self.unwind(depth)
            self._guard.run(self._close, opened, result, None)
        finally:
            del opened  # a traceback would keep the whole graph alive through it
        return result

    def _pause_collector(self) -> None:
        """Describing a large graph makes so many objects that Python would search its whole heap."""
        if gc.isenabled():
            self._owes_collector = True  # first, so that `unwind` can make good an interrupt at any point
            gc.disable()

    def _resume_collector(self) -> None:
        if self._owes_collector:
            gc.enable()
            self._owes_collector = False

    def _begin(self, call: Call, accumulates: bool) -> _Open:
        if self._open:
            self._inside.before_inner_pass(self._open[0].running)
        opened = _Open(self._opening.open(Request.of(call, accumulates), self._sites.current()[0]))
        watched = self._opening.inspect(opened.running)
        if opened.running.is_first and not self._open:
            self._memory.before_first_pass(opened.running.request.outputs)
        self._open.append(opened)
        self._clock.set_backward_depth(len(self._open))
        opened.has_hooks = self._inside.attach(opened.running, watched, opened.handles)
        return opened

    def _close(self, opened: _Open, result: Any, error: Exception | None) -> None:
        running = opened.running
        if error is not None and is_out_of_memory(error):
            self._memory.note_failure(error, "backward", running.request.outputs)
        elif running.is_first and not self._open:
            self._memory.after_first_pass()
        self._closing.close(running, self._open[-1].running if self._open else None, result, error)
        self._repeats.follow(running.fact, needs_hooks=opened.has_hooks or bool(running.graph.walk.risky))


def _is_part_of_something_else() -> bool:
    """Whether this pass belongs to an outer one, to a `torch.func` transform, or to a compiler's work."""
    is_compiling = (
        api.in_jit_trace()
        or (api.dispatch_depth() and api.in_graph_capture())
        or torch.compiler.is_compiling()
    )
    return api.graph_task() != -1 or api.in_functorch() or bool(is_compiling)
