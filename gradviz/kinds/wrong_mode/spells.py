"""Follows each `eval()` until it is undone, to see whether the model is trained meanwhile."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradviz.analysis import lineage
from gradviz.model.facts import BackwardPass
from gradviz.model.records import ModuleRecord, OptimizerRecord, Value
from gradviz.model.training import ModeSwitch

MIN_STEPS = 3
MAX_MODULES = 64


@dataclass(slots=True, eq=False)
class Spell:
    """After the `switch` the model made an `evaluation`, and then a `forward` call for this `backward`.

    Its optimizer had taken `steps_before` by then. `is_whole` means that every layer had been training.
    """

    switch: ModeSwitch
    is_whole: bool
    evaluation: Value | None = None
    forward: Value | None = None
    backward: BackwardPass | None = None
    optimizer: OptimizerRecord | None = None
    steps_before: int = 0

    @property
    def steps(self) -> int:
        return self.optimizer.steps - self.steps_before if self.optimizer else 0


class Spells:
    """An `eval()` is `meant` for training where training has followed it directly."""

    def __init__(self) -> None:
        self._open: dict[ModuleRecord, Spell] = {}
        self._meant: set[ModuleRecord] = set()

    def note_switch(self, switch: ModeSwitch) -> None:
        if switch.training:
            switched = {layer.module for layer in switch.layers}
            self._open = {
                module: spell
                for module, spell in self._open.items()
                if switched.isdisjoint(layer.module for layer in spell.switch.layers)
            }
        elif switch.leaves and switch.layers and len(switch.members) > 1 and len(self._open) < MAX_MODULES:
            known = self._open.get(switch.module)
            if known is None or known.evaluation is None:
                is_whole = known.is_whole if known else all(layer.was_training for layer in switch.layers)
                self._open[switch.module] = Spell(switch, is_whole)

    def note_pass(self, backward: BackwardPass) -> None:
        for spell in self._open.values():
            if spell.optimizer is None and not spell.switch.leaves.isdisjoint(backward.gradients):
                _examine(spell, backward)

    def forgotten(self) -> Iterator[Spell]:
        for module, spell in self._open.items():
            if spell.steps and spell.evaluation is None:
                self._meant.add(module)
            if spell.steps >= MIN_STEPS and module not in self._meant:
                yield spell


def _examine(spell: Spell, backward: BackwardPass) -> None:
    members, used = spell.switch.members, lineage.ancestors(backward.roots)
    if spell.forward is None:
        taken = set(used)
        calls = (each for each in backward.recent if each.evaluated and each.module in members)
        spell.evaluation = next((each for each in calls if each not in taken), None)
    spell.forward = next(
        (v for v in reversed(used) if v.evaluated and v.requires_grad and v.module in members), None
    )
    trained = (leaf.optimizer for leaf in backward.gradients if leaf in spell.switch.leaves)
    if spell.forward and (optimizer := next(filter(None, trained), None)):
        spell.backward, spell.optimizer, spell.steps_before = backward, optimizer, optimizer.steps
