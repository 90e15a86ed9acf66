"""Runs a compiled call eagerly, on copies, and records that run to see where NaN or Inf is born."""

import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, deep
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import Call, Codes, Leaves, Modules, Sites
from gradviz.capture.replay import apart, births, doubles, invocations
from gradviz.capture.replay.batches import tensors_in_batch
from gradviz.capture.replay.births import Birth, badness
from gradviz.capture.replay.player import Player
from gradviz.capture.replay.recorder import Recorder
from gradviz.capture.replay.tape import Compiled, Tape, Unplayable, needed
from gradviz.capture.schedule import Schedule
from gradviz.model.experiments import BornEagerly
from gradviz.model.findings import Finding
from gradviz.model.steps import Detail

MAX_CALLS = 8


def search(tape: Tape, alarm: Finding) -> Iterator[BornEagerly | str]:
    """Only where no call outside accounts for the finding, since compiled code can hold harmless NaN."""
    if not tape.compiled or alarm.phase == "update" or births.find(tape, alarm):
        return
    is_backward = alarm.phase == "backward"
    spoiled = [call for call in tape.compiled if badness(slot.copy for slot in call.results)]
    suspects = tape.compiled[::-1] if is_backward else spoiled
    problem = None
    for call in suspects[:MAX_CALLS]:
        try:
            eager, birth = run(tape, call, is_backward)
        except Exception as error:
            problem = str(error) if isinstance(error, Unplayable) else f"it raised {error!r:.200}"
            continue
        if birth:
            tape.eager = call, eager
            yield BornEagerly(tape.step, birth.op.describe(tape.step), is_backward, birth.is_nan)
            return
    if problem:
        yield f"The compiled code of step {tape.step} could not be run eagerly on copies: {problem}."
    elif suspects and alarm.phase != "input":
        yield f"Run eagerly on copies, the compiled code of step {tape.step} did not make the NaN again."


def run(
    tape: Tape, call: Compiled, is_backward: bool, prepare: Callable[[Player], None] = lambda _: None
) -> tuple[Tape, Birth | None]:
    """The call's own tape, and where its results or its gradients stop being finite."""
    taping = _Taping(tape.step)
    with Player(tape) as player, doubles.rehearsal():
        prepare(player)
        player.run(needed(tape.ops, [*call.invocation.reads, *call.inputs]))
        # The step has changed the parameters since, and they are to be as the call had them.
        held = {
            slot: slot.original for op in tape.ops[::-1] for slot in op.reads if slot.original
        } | call.inputs
        slots = {id(tensor): slot for slot, alive in held.items() if (tensor := alive()) is not None}
        copies = doubles.Doubles(lambda tensor: player[slots[id(tensor)]] if id(tensor) in slots else tensor)
        function, args, kwargs = invocations.prepare(call.invocation, copies, player.__getitem__)
        casting = call.invocation.autocast
        with torch.autocast(*casting) if casting else nullcontext():
            results = taping.forward(function, args, kwargs)
    eager, read = taping.recorder.tape, taping.recorder.slots.read
    if eager.problem is not None:
        raise Unplayable(eager.problem)
    if not is_backward:
        return eager, births.behind(eager, [read(each) for each in results if badness([each])])
    # What the rest of the step sent back does not matter to a slope that is not finite.
    taping.backward([each for each in results if each.requires_grad])
    return eager, births.in_backward(eager, [op for op in eager.ops if not op.roots], eager.completed())


class _AtBackward(BaseException):
    """Ends a compiled training step before it could reach an optimizer."""


class _Taping(TorchFunctionMode):
    def __init__(self, step: int) -> None:
        super().__init__()
        clock = Clock()
        sites = Sites(Codes(Outlet(lambda _: None)), Modules(), Schedule(clock, lambda: Detail.SUMMARY))
        self.recorder = Recorder(clock, sites, Leaves(count().__next__), list, lambda _: None)
        self.recorder.tape.step = step
        self._thread = threading.current_thread()
        self._roots: list[Tensor] = []

    def forward(self, function: Any, args: Any, kwargs: Any) -> list[Tensor]:
        deep.watch_functions(self._apply)
        try:
            with self, suppress(_AtBackward):
                return list(tensors_in_batch(function(*args, **kwargs)))
        finally:
            deep.unwatch_functions(self._apply)
        return self._roots

    def backward(self, results: list[Tensor]) -> None:
        """Only towards leaves that are copies."""
        leaves = [tensor for tensor, _ in self.recorder.slots.leaves()]
        if results and leaves:
            given = [torch.ones_like(each) for each in results]
            call = Call(torch.autograd.grad, (results, leaves, given), {"allow_unused": True})
            deep.FUNCTION_BACKWARD.install(self._backward)
            try:
                self._call(self.recorder.before_pass, operators.AUTOGRAD_GRAD, call)
            finally:
                deep.FUNCTION_BACKWARD.uninstall(self._backward)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        apart.tick()
        call = Call(func, args, kwargs or {})
        if func in (Tensor.backward, torch.autograd.backward):
            self._roots = list(tensors_in_batch(args[0]))
            raise _AtBackward
        if func is torch.autograd.grad:
            return self._call(self.recorder.before_pass, operators.AUTOGRAD_GRAD, call)
        name = getattr(func, "__name__", "call")
        name = func.__self__.__name__ if name == "__get__" else name.partition(".")[0]
        return self._call(self.recorder.before_call, operators.operator(name), call)

    def _call(self, announce: Any, operator: Any, call: Call) -> Any:
        return self._recorded(announce, (operator, call), lambda: call.func(*call.args, **call.kwargs))

    def _apply(self, make: Any, kind: type, args: tuple[Any, ...]) -> Any:
        return self._recorded(self.recorder.before_apply, (kind, args), lambda: make(*args))

    def _backward(self, make: Any, node: Any, args: tuple[Any, ...]) -> Any:
        def run() -> Any:
            with self if threading.current_thread() is self._thread else nullcontext():
                return make(*args)

        return self._recorded(self.recorder.before_backward, (node, args), run)

    def _recorded(self, announce: Any, about: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        if threading.current_thread() is not self._thread:
            return make()
        depth = self.recorder.depth
        try:
            with api.without_functions():
                sequel = announce(*about)
            result = make()
        finally:
            self.recorder.unwind(depth)
        with api.without_functions():
            if sequel is not None:
                sequel(result)
        return result
