"""Runs a compiled module eagerly, on a copy of it, to see the line at which NaN or Inf is born."""

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import Codes, Modules, Sites, tensors_in
from gradviz.capture.replay import apart, births, modes
from gradviz.capture.replay.births import badness
from gradviz.capture.replay.player import Player
from gradviz.capture.replay.tape import Compiled, Slot, Tape, fill, needed
from gradviz.capture.schedule import Schedule
from gradviz.model.experiments import BornEagerly
from gradviz.model.findings import Finding
from gradviz.model.records import Value
from gradviz.model.steps import Detail
from gradviz.operators import operator


def search(tape: Tape, alarm: Finding) -> Iterator[BornEagerly | str]:
    """Only where no call outside accounts for the finding, since compiled code can hold harmless NaN."""
    if not tape.compiled or alarm.phase == "update" or births.find(tape, alarm):
        return
    spoiled = [call for call in tape.compiled if badness(slot.copy for slot in call.results)][:1]
    suspects = spoiled or (tape.compiled[::-1] if alarm.phase == "backward" else [])
    for call in suspects:
        if (found := _run(tape, call)) and found.is_backward != bool(spoiled):
            yield found
            return
    if suspects:
        yield f"Run eagerly on copies, the compiled code of step {tape.step} did not make the NaN again."


def _run(tape: Tape, call: Compiled) -> BornEagerly | None:
    if (module := call.module()) is None:
        return None
    given: list[Slot] = []
    fill((call.args, call.kwargs), given.append)
    with Player(tape) as player:
        player.run(needed(tape.ops, given))
        args, kwargs = fill((call.args, call.kwargs), lambda slot: _fresh(player[slot]))
        memo: dict[int, Any] = {}
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            value = _fresh(player[call.state[name]])
            memo[id(tensor)] = (
                Parameter(value, value.requires_grad) if isinstance(tensor, Parameter) else value
            )
    twin, watch = copy.deepcopy(module, memo), _Watch(tape.step)
    modes.set_random_state(call.random)
    with torch.autocast(*call.autocast) if call.autocast else nullcontext(), watch:
        result = twin(*args, **kwargs)
    if watch.born is None:
        results = [each for each in _tensors(result) if each.requires_grad]
        watch.follow(results)
        # What the rest of the step sent back does not matter to a slope that is not finite.
        torch.autograd.backward(results, [torch.ones_like(each) for each in results])
    return watch.born


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _tensors(result: Any) -> list[Tensor]:
    return tensors_in([list(result.values()) if isinstance(result, dict) else result])


class _Watch(TorchFunctionMode):
    """NaN counts only if it is made from none. Inf alone is left out, as masks are made of it."""

    def __init__(self, step: int) -> None:
        super().__init__()
        self.born: BornEagerly | None = None
        self._step = step
        self._sites = Sites(
            Codes(Outlet(lambda _: None)), Modules(), Schedule(Clock(), lambda: Detail.SUMMARY)
        )
        self._made: list[tuple[int, Value]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        apart.tick()
        before = badness(tensors_in((*args, *(kwargs or {}).values())))
        result = func(*args, **(kwargs or {}))
        if results := tensors_in([result]):
            op, (site, module) = operator(getattr(func, "__name__", "call")), self._sites.current()
            shape, dtype = tuple(results[0].shape), results[0].dtype
            value = Value(op, site, module, self._step, 0, (), shape, dtype, False, lambda: None)
            self._made.append((api.next_node_number(), value))
            if self.born is None and op.creates_nonfinite and before < 2 == badness(results):
                self.born = BornEagerly(self._step, value, is_backward=False)
        return result

    def follow(self, results: list[Tensor]) -> None:
        seen, pending = set(), [each.grad_fn for each in results]
        while pending:
            if (node := pending.pop()) is not None and node not in seen and node.next_functions:
                seen.add(node)
                node.register_hook(partial(self._after_node, api.node_number(node)))
                pending += [child for child, _ in node.next_functions]

    def _after_node(self, number: int, sent: Any, arrived: Any) -> None:
        if self.born is None and badness(sent) and not badness(arrived):
            value = next(value for end, value in self._made if number < end)
            self.born = BornEagerly(self._step, value, is_backward=True)
