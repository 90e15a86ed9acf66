"""Splits a loss into the terms that were added up, and takes the gradient of each."""

from collections.abc import Hashable, Iterator
from itertools import combinations

import torch
from torch import Tensor

from gradviz.capture.replay import budget
from gradviz.capture.replay.flow import Flow, size
from gradviz.capture.replay.player import Player
from gradviz.capture.replay.tape import Op, Slot, Tape
from gradviz.model.experiments import LossSplit, Term
from gradviz.model.operators import Trait
from gradviz.model.records import Leaf
from gradviz.source.syntax import location

MAX_TERMS = 6
MAX_PARTS = 1_000


def split(tape: Tape, call: Op) -> Iterator[LossSplit | str]:
    flow, lines = Flow(tape.ops, call.roots[0]), dict[Hashable, list[tuple[Slot, float]]]()
    for slot, weight in _parts(flow, call.roots[0]):
        maker = flow.makers.get(slot)
        lines.setdefault(location(maker.site, None) if maker else slot, []).append((slot, weight))
    trained = flow.trained()
    if len(lines) < 2 or not trained:
        return
    if (
        len(lines) > MAX_TERMS
        or len(lines) * sum(size(s) * s.dtype.itemsize for s in trained) > budget.limit()
    ):
        yield f"The loss has {len(lines)} terms, which are too many to split its gradient by."
        return
    terms, gradients = [], []
    wanted, kept = {slot for parts in lines.values() for slot, _ in parts}, dict[Slot, Tensor]()
    with Player(tape) as player:
        for op in flow.ops:
            # Copied before it is used, since `total += part` writes over a term.
            kept |= {
                slot: player[slot].sum().cpu() for slot in op.reads if slot in wanted and slot not in kept
            }
            player.play(op, **({"retain_graph": True} if op.roots else {}))
        for parts in lines.values():
            total = torch.stack([kept[slot].float() * weight for slot, weight in parts]).sum()
            gradients.append(given := _gradients(total, {slot: player[slot] for slot in trained}))
            norms = {leaf: norm for leaf, each in given.items() if (norm := float(each.norm()))}
            terms.append(Term(flow.describe(parts[0][0], tape.step), float(total.detach()), norms))
    cosines = {}
    for one, other in combinations(range(len(terms)), 2):
        if shared := terms[one].norms.keys() & terms[other].norms.keys():
            product = sum(float((gradients[one][leaf] * gradients[other][leaf]).sum()) for leaf in shared)
            lengths = [sum(terms[at].norms[leaf] ** 2 for leaf in shared) ** 0.5 for at in (one, other)]
            cosines[one, other] = product / (lengths[0] * lengths[1])
    yield LossSplit(tape.step, call.site, terms, cosines)


def _gradients(total: Tensor, leaves: dict[Slot, Tensor]) -> dict[Leaf, Tensor]:
    if not total.requires_grad:
        return {}
    found = torch.autograd.grad(total, list(leaves.values()), retain_graph=True, allow_unused=True)
    pairs = zip(leaves, found, strict=True)
    return {slot.leaf: each.to_dense().float() for slot, each in pairs if each is not None and slot.leaf}


def _parts(flow: Flow, root: Slot) -> list[tuple[Slot, float]]:
    """A weighted term, such as `0.1 * b`, stays whole. A factor on a sum goes to each of its terms."""
    found, pending = list[tuple[Slot, float]](), [(root, 1.0)]
    while pending and len(found) < MAX_PARTS:
        slot, weight = pending.pop()
        inner, factor = slot, weight
        while (scaled := _scaled(flow, inner, inner is root)) is not None:
            inner, factor = scaled[0], factor * scaled[1]
        op = flow.makers.get(inner)
        is_sum = (
            op and op.operator.has(Trait.ADDITION, Trait.SUBTRACTION) and size(inner) == 1 and not op.kwargs
        )
        if op and is_sum and not op.operator.has(Trait.REFLECTED):
            signs = 1.0, -1.0 if op.operator.has(Trait.SUBTRACTION) else 1.0
            pairs = zip(op.args, signs, strict=False)
            pending += [(each, factor * sign) for each, sign in pairs if isinstance(each, Slot)][::-1]
        elif slot.copy is None or slot.made_at is None:  # not the zero from which a total starts
            found.append((slot, weight))
    return found if not pending else []


def _scaled(flow: Flow, slot: Slot, is_root: bool) -> tuple[Slot, float] | None:
    op = flow.makers.get(slot)
    if op is None or size(slot) != 1 or op.kwargs or not op.reads or op.args[0] is not op.reads[0]:
        return None
    other = op.args[1] if len(op.args) == 2 else None
    if op.operator.has(Trait.NEGATION):
        return op.reads[0], -1.0
    if op.operator.has(Trait.PRODUCT) and not op.operator.has(Trait.REFLECTED):
        if isinstance(other, int | float) and other:
            return op.reads[0], 1 / other if op.operator.has(Trait.DIVISION) else other
        if is_root and isinstance(other, Slot) and other not in flow.learned:  # a gradient scaler's factor
            return op.reads[0], 1.0
    return None
