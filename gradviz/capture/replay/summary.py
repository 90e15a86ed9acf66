"""Sums up the tensors of a recorded step for the views."""

from collections import Counter
from collections.abc import Hashable

import torch
from msgspec.structs import replace
from torch import Tensor

from gradviz.capture.replay import names
from gradviz.capture.replay.player import Player
from gradviz.capture.replay.tape import Slot, Tape, needed
from gradviz.model.recording import RecordingSummary, TensorSummary
from gradviz.source import places

BINS, MAX_BAD, MAX_TENSORS = 16, 6, 300


def of_tape(tape: Tape, slots: dict[str, Slot]) -> RecordingSummary:
    """The calls nearest to the loss come first, then the parameters."""
    keys = names.shortest(names.of_modules(tape)) | names.shortest(slots)
    ops = needed(tape.ops, tape.witnesses)
    written = {slot.memory for op in ops for slot in op.writes}
    calls = Counter[Hashable]((op.site, op.module, op.operator) for op in ops if op.made and not op.roots)
    last = {(op.site, op.module, op.operator): op for op in ops}
    shown, numbers = set(list(calls)[-MAX_TENSORS:]), {op: at for at, op in enumerate(tape.ops)}
    found: dict[Hashable, TensorSummary] = {}
    with Player(tape) as player:
        for op in ops:
            player.play(op)
            at = op.site, op.module, op.operator
            if at not in shown or at in found or not _is_plain(value := player[slot := op.made[0]].detach()):
                continue
            if op is last[at] or not bool(value.isfinite().all()):
                # A name gives the tensor as it ends up, and a number as this call left it.
                key = None if slot.memory in written else keys.get(slot)
                summary = _of_tensor(key or names.numbered(op, numbers[op]), value)
                place = replace(places.of_site(op.site), source="", library=())
                module = op.module and (op.module.name or op.module.kind)
                found[at] = replace(summary, op=op.operator.name, place=place, module=module, calls=calls[at])
    owned = {
        name: slot.copy
        for name, slot in slots.items()
        if slot.is_parameter and slot.leaf and slot.leaf.name == name
    }
    parameters = [(name, copy) for name, copy in owned.items() if copy is not None and _is_plain(copy)]
    summaries = [_of_tensor(*each) for each in parameters[: MAX_TENSORS - len(found)]]
    return RecordingSummary(step=tape.step, tensors=(*found.values(), *summaries))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_complex() or tensor.is_quantized)


def _of_tensor(key: str, tensor: Tensor) -> TensorSummary:
    values = tensor.cpu()
    summary, is_finite = TensorSummary(key=key, shape=tuple(values.shape)), values.isfinite()
    if not bool(is_finite.all()):
        bad = tuple(map(tuple, (~is_finite).nonzero()[:MAX_BAD].tolist()))
        summary = replace(summary, nan=int(values.isnan().sum()), inf=int(values.isinf().sum()), bad=bad)
        values = values[is_finite]
    if not values.numel():
        return summary
    low, high = float((values := values.double()).min()), float(values.max())
    counts = (values / 2).histc(BINS, low / 2, high / 2).long().tolist() if low < high else [values.numel()]
    return replace(summary, low=low, high=high, counts=tuple(counts))
