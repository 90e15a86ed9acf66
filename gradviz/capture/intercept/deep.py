"""What a deep trace adds to the mode and the hooks: it tells the recorder of each call, before and after."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import ref

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradviz.capture.compat import api, deep, streams
from gradviz.capture.compat.hooks import is_users_own
from gradviz.capture.fingerprints import Printer
from gradviz.capture.intercept import routes
from gradviz.capture.intercept.mode import Mode
from gradviz.capture.intercept.routes import Route
from gradviz.capture.record import Call
from gradviz.capture.replay import Recorder
from gradviz.model.errors import Stopped

_UNRECORDED = (Route.READ_GRADIENT, Route.SET_GRADIENT, Route.REGISTER_HOOK)


@dataclass(eq=False)
class DeepMode(Mode):
    """It is one mode with the ordinary one, so that it steps aside wherever that does."""

    _recorder: Recorder
    _printer: Printer

    def __post_init__(self) -> None:
        super().__post_init__()
        self._handles: list[Any] = []
        self._steps: dict[int, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        try:
            op, route = routes.known[func]
        except (KeyError, TypeError):
            op, route = routes.find(func)
        if op is None or route in _UNRECORDED or not self._can_record():
            result = Mode.__torch_function__(self, func, types, args, kwargs)
            if route is Route.REGISTER_HOOK and self._can_record():
                self._tell(self._note_hook, args[0])
            return result
        recorder, printer, is_pass = self._recorder, self._printer, route is Route.BACKWARD
        announce = recorder.before_pass if is_pass else recorder.before_call
        note = printer.before_pass if is_pass else printer.before_call
        call = Call(func, args, kwargs or {})
        return self._recorded(
            announce, (op, call), Mode.__torch_function__, (self, func, types, args, kwargs), note
        )

    def run_hook(self, table: int, hook: Callable[..., Any], gradient: Any) -> Any:
        if not self._is_listening():
            return hook(gradient)
        return self._recorded(self._recorder.before_hook, (table, hook, [gradient]), hook, [gradient])

    def install(self) -> None:
        api.never_compile(self._before_step.__code__)
        api.never_compile(self._after_step.__code__)
        deep.watch_functions(self._apply)
        deep.FUNCTION_BACKWARD.install(self._backward)
        deep.NEXT_BATCH.install(self._next_batch)
        deep.NEXT_INDEX.install(self)
        for patch in deep.MODULE_HOOKS:
            patch.install(self._watch_module_hooks)
        self._handles.append(register_optimizer_step_pre_hook(self._before_step))
        self._handles.append(register_optimizer_step_post_hook(self._after_step))

    def uninstall(self) -> None:
        deep.unwatch_functions(self._apply)
        deep.FUNCTION_BACKWARD.uninstall(self._backward)
        deep.NEXT_BATCH.uninstall(self._next_batch)
        deep.NEXT_INDEX.uninstall(self)
        for patch in deep.MODULE_HOOKS:
            patch.uninstall(self._watch_module_hooks)
        while self._handles:
            self._handles.pop().remove()
        self._steps.clear()

    def _can_record(self) -> bool:
        if not self._guard.is_active or api.in_functorch() or api.in_jit_trace():
            return False
        is_captured = streams.HAS_CUDA and streams.is_making_graph()
        return not is_captured and not (api.dispatch_depth() and api.in_graph_capture())

    def _is_listening(self) -> bool:
        """The mode is off the stack inside the calls that it makes, and on other threads."""
        return not is_dynamo_compiling() and self.position() is not None and self._can_record()

    def _tell(self, action: Callable[..., Any], *args: Any) -> Any:
        return self._guard.run(self._recorder.safely, action, *args, may_stop=False)

    def _print(self, action: Callable[..., Any], *args: Any) -> Any:
        return self._guard.run(self._printer.safely, action, *args, may_stop=False)

    def _recorded(
        self,
        announce: Callable[..., Any],
        about: Any,
        make: Callable[..., Any],
        args: Any,
        note: Callable[..., Any] | None = None,
    ) -> Any:
        """Tells the recorder's `announce`, and the printer's `note`, `about` the call."""
        recorder, printer = self._recorder, self._printer
        depth, was_muted = recorder.depth, printer.is_muted
        try:
            sequel, tape = self._tell(announce, *about), recorder.tape
            take_prints = note and self._print(note, *about)
            result = make(*args)
        except Stopped:  # it comes after a backward pass, which so belongs to the step
            recorder.unwind(depth)
            if sequel is not None and tape is recorder.tape and announce == recorder.before_pass:
                self._tell(sequel, None)
            raise
        except Exception as error:
            recorder.unwind(depth)
            self._tell(recorder.note_error, error)
            raise
        finally:
            recorder.unwind(depth)
            printer.is_muted = was_muted
        if take_prints:
            self._print(take_prints, result)
        # With several optimizers, a step can end inside the loader that gives the next its batch.
        if sequel is not None and (tape is recorder.tape or announce == recorder.before_batch):
            self._tell(sequel, result)
        return result

    def _apply(self, make: Callable[..., Any], kind: type, args: tuple[Any, ...]) -> Any:
        if not self._is_listening():
            return make(*args)
        return self._recorded(
            self._recorder.before_apply, (kind, args), make, args, self._printer.before_apply
        )

    def _backward(self, make: Callable[..., Any], node: Any, args: tuple[Any, ...]) -> Any:
        if not self._is_listening():
            return make(*args)
        return self._recorded(self._recorder.before_backward, (node, args), make, args)

    def _next_batch(self, make: Callable[..., Any], iterator: Any, args: tuple[Any, ...]) -> Any:
        if not self._is_listening():
            return make(*args)
        return self._recorded(
            self._recorder.before_batch, (iterator,), make, args, self._printer.before_batch
        )

    def _note_hook(self, tensor: Any) -> None:
        self._recorder.attach(id(api.gradient_hooks(tensor)[0]), [tensor])

    def _watch_module_hooks(self, hooks: list[Any], tensors: list[Any]) -> None:
        """The list is torch's own, made for this call of the module."""
        if hooks and self._is_listening():
            self._tell(self._recorder.attach, id(hooks), tensors)
            run = partial(_run_module_hook, ref(self), id(hooks))
            hooks[:] = [partial(run, each) if is_users_own(each) else each for each in hooks]

    def record_module_hook(self, key: int, hook: Any, args: tuple[Any, ...]) -> Any:
        """The mode is on by now, as it is for any custom Function's node."""
        if not self._is_listening():
            return hook(*args)
        return self._recorded(self._recorder.before_hook, (key, hook, args[1]), hook, args)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_listening():
            self._steps[id(optimizer)] = self._tell(self._recorder.before_step, optimizer)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not is_dynamo_compiling() and id(optimizer) in self._steps:
            self._print(self._printer.after_step, optimizer)
            if sequel := self._steps.pop(id(optimizer)):
                self._tell(sequel, None)


def _run_module_hook(held: ref[DeepMode], key: int, hook: Any, *args: Any) -> Any:
    """The graph that holds this can outlive the trace."""
    return hook(*args) if (mode := held()) is None else mode.record_module_hook(key, hook, args)


api.never_compile(DeepMode.__torch_function__.__code__)
