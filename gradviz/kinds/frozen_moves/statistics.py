"""Finds batch normalisation that was frozen, and that updates its running statistics all the same."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gradviz.analysis import naming
from gradviz.model.facts import BackwardPass
from gradviz.model.operators import Trait
from gradviz.model.records import ModuleRecord, Value
from gradviz.model.steps import Detail
from gradviz.model.training import ModeSwitch
from gradviz.source import names
from gradviz.source.search import receiver
from gradviz.source.syntax import Span, innermost

_WITH_WEIGHTS = 5
"""Operands: the input, two statistics, a weight and a bias."""
MAX_LAYERS = 4096


class Drift(NamedTuple):
    """The `call` moved its statistics. A `part` around it was `held` in eval mode, and that `undone`."""

    call: Value
    undone: ModeSwitch | None = None
    held: Span | None = None
    part: str | None = None


class Statistics:
    def __init__(self) -> None:
        self.wants_pass = False
        self.trained: set[ModuleRecord] = set()
        self._held: dict[ModuleRecord, ModeSwitch] = {}
        self._undone: dict[ModuleRecord, ModeSwitch] = {}

    def note_switch(self, switch: ModeSwitch) -> None:
        if len(self._held) + len(self._undone) > MAX_LAYERS:
            self._held, self._undone = {}, {}
        for layer in (each for each in switch.layers if each.keeps_statistics):
            held = self._held.get(layer.module)
            if not switch.training:
                if held is None or len(switch.members) <= len(held.members):
                    self._held[layer.module] = switch
            elif held is not None and held.module is switch.module:
                del self._held[layer.module]
                self._undone.pop(layer.module, None)
            elif not layer.was_training:
                self._undone[layer.module], self.wants_pass = switch, True

    def drifts(self, backward: BackwardPass) -> Iterator[Drift]:
        if not self.wants_pass and (backward.detail < Detail.GRAPH or backward.step > 2):
            return
        self.wants_pass = False
        for call in backward.recent:
            if call.module and not call.evaluated and Trait.KEEPS_STATISTICS in call.op.traits:
                yield from filter(None, [self._drift(call, call.module)])

    def _drift(self, call: Value, layer: ModuleRecord) -> Drift | None:
        is_frozen = len(call.inputs) == _WITH_WEIGHTS and not any(v.requires_grad for v in call.inputs[1:])
        if not is_frozen and len(self.trained) < MAX_LAYERS:
            self.trained.add(layer)
        undone, held = self._undone.get(layer), self._held.get(layer)
        # A part that still trains may have been in eval mode only to be evaluated.
        is_meant = is_frozen or (undone and held and held.module is layer and held.step == undone.step)
        if is_meant and undone and held and held.module in undone.members:
            return Drift(call, undone, innermost(held.site), held.module.name)
        if not is_frozen or call.no_grad:
            return None
        return (undone and _held_before_trace(call, layer, undone)) or Drift(call)


def _held_before_trace(call: Value, layer: ModuleRecord, undone: ModeSwitch) -> Drift | None:
    path, start = layer.name or "", len(undone.module.name or "")
    parts = [path[: match.end()] for match in re.finditer(r"\.\w+", path) if match.start() >= start]
    for held in naming.calls_near("eval", undone.site):
        for part in parts:
            if names.last_word(receiver(held)) == names.last_word(part):
                return Drift(call, undone, held, part)
    return None
