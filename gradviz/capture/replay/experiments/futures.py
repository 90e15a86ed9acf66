"""Changes the later positions of a sequence, and finds where an earlier prediction changes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, product, takewhile
from math import ceil, isfinite
from typing import NamedTuple

import torch
from torch import Tensor

from gradviz.capture.replay import player
from gradviz.capture.replay.experiments import shifts, twins
from gradviz.capture.replay.experiments.shifts import Shift
from gradviz.capture.replay.flow import Flow, is_float, size
from gradviz.capture.replay.tape import Op, Slot, Tape, Trial, needed
from gradviz.model.experiments import FutureSeen
from gradviz.model.operators import Trait

MAX_SEEDS = 3


class _Sign(NamedTuple):
    """A call shows causal intent for sequences of this length. `adds` is the most that its mask adds."""

    length: int
    mask: Slot | None = None
    adds: float | None = None


@dataclass
class _Run:
    """A changed slot is `in_order` if the earlier positions are as they were along some axis, its `time`."""

    position: int
    in_order: dict[Slot, bool] = field(default_factory=dict)
    time: dict[Slot, int] = field(default_factory=dict)
    moved: Tensor | None = None
    noise: float = 0.0
    decides: bool = False
    """A call made integers or truth values out of what was changed, and a twin does not follow those."""
    scores: set[Slot] = field(default_factory=set)
    """They pair each position with every other, and it is for a mask to put their rows in order."""

    def scores_in(self, path: list[Op]) -> list[Op]:
        return list(takewhile(lambda op: op.made[0] in self.scores, path))


def test(tape: Tape, call: Op) -> Iterator[FutureSeen]:
    flow = Flow(tape.ops, call.roots[0])
    signs = _signs(tape, flow)
    found = []
    for shift in (shifts.find(tape, flow) or list(_unshifted(flow, signs)))[:MAX_SEEDS]:
        length = shift.seed.shape[shift.axis]
        for position in dict.fromkeys((length // 2 | 1, length - 1)):
            run = _play(tape, flow, shift, position)
            if leak := _leak(tape, flow, shift, run, signs) or _by_integers(tape, flow, shift, run, signs):
                found.append(leak)
                break
        else:
            # One way in is causal, so another that is not feeds an encoder, as in an autoencoder of text.
            if shift.by and run.in_order.get(shift.scored.prediction):
                return
    yield from found[:1]


def _by_integers(
    tape: Tape, flow: Flow, shift: Shift, run: _Run, signs: dict[Op, _Sign]
) -> FutureSeen | None:
    """Only on the CPU, where an index out of range is an error that can be caught.

    Nor where the program had made Python's numbers of the data, as the recorded calls have the old ones.
    """
    if not run.decides or any(slot.device.type != "cpu" for op in flow.ops for slot in op.made):
        return None
    end = tape.ops.index(flow.makers[shift.scored.prediction])
    escaped = [slot for slot, at in tape.escapes.items() if at <= end and slot.dtype is not torch.bool]
    if shift.seed in escaped or any(shift.seed in op.reads for op in needed(tape.ops, escaped)):
        return None
    with suppress(twins.Strayed):
        free = _play(tape, flow, shift, run.position, twins.FreeTwin)
        if leak := _leak(tape, flow, shift, free, signs):
            path = _path(flow, free, shift.scored.prediction)
            is_used = any(flow.uses_weights(op) for op, _ in flow.after(path[0]))
            is_moved = all(map(_only_moves, takewhile(lambda op: not is_float(op.made[0]), path)))
            is_choice = any(not is_float(slot) and slot in flow.learned for slot in free.in_order)
            leak.through = "choice" if is_choice else "shift" if is_used and is_moved else "layout"
            return leak
    return None


def _only_moves(op: Op) -> bool:
    """Or tests each element by itself."""
    is_test = op.made[0].dtype is torch.bool and op.made[0].shape == op.reads[0].shape
    return is_test or op.operator.has(*twins.MOVES)


def _signs(tape: Tape, flow: Flow) -> dict[Op, _Sign]:
    squares = {
        op: slot
        for op in flow.ops
        for slot in op.reads
        if slot not in flow.learned and not flow.learned.isdisjoint(op.reads) and _is_square(slot)
    }
    found: dict[Op, _Sign] = {}
    with player.Player(tape, graph=False) as played:
        played.run(needed(flow.ops, squares.values()))
        for op, slot in squares.items():
            if played[slot].layout is torch.strided and _is_triangular(mask := played[slot]):
                is_added = is_float(slot) and op.operator.has(Trait.ATTENTION, Trait.ADDITION)
                most = float(mask.abs().max()) if is_added else None
                found[op] = _Sign(slot.shape[-1], slot, most if most and isfinite(most) else None)
    for op in flow.ops:
        if op.kwargs.get("is_causal") is True and op not in found:
            found[op] = _Sign(op.reads[0].shape[-2])
        elif op.operator.has(Trait.PADS) and op.reads and len(op.args) > 1:
            sides = op.args[1]
            if len(sides) == 2 and type(sides[0]) is int and sides[0] > 0 == sides[1]:
                found[op] = _Sign(op.reads[0].shape[-1])
    return found


def _is_square(slot: Slot) -> bool:
    return len(slot.shape) > 1 and slot.shape[-1] == slot.shape[-2] >= shifts.MIN_LENGTH and size(slot) > 0


def _is_triangular(mask: Tensor) -> bool:
    first = mask[(0,) * (mask.ndim - 2)].cpu()
    above = torch.ones(first.shape, dtype=torch.bool).triu(2)  # the diagonal itself may be off by one
    upper, lower = first[above], first[above.T]
    return bool((upper == upper[0]).all() and (lower == lower[0]).all() and upper[0] != lower[0])


def _unshifted(flow: Flow, signs: dict[Op, _Sign]) -> Iterator[Shift]:
    lengths = {length for length, _, _ in signs.values() if length >= shifts.MIN_LENGTH}
    padded = {op.made[0]: op.reads[0] for op in signs if op.operator.has(Trait.PADS)}
    for seed in sorted((padded.get(chain[0], chain[0]) for chain in flow.entries()), key=size)[-1:]:
        for axis in (axis for axis, length in enumerate(seed.shape) if length in lengths):
            found = (
                each for pair in shifts.scored(flow)[-1:] for each, _ in shifts.layouts(seed, axis, pair)
            )
            yield from islice((each for each in found if each.shape[each.time] == seed.shape[axis]), 1)


def _play(tape: Tape, flow: Flow, shift: Shift, position: int, kind: type[twins.Twin] = twins.Twin) -> _Run:
    run, length, prediction = _Run(position), shift.seed.shape[shift.axis], shift.scored.prediction
    parts = [lambda slot: twins.along(slot, shift.axis, lambda index: index >= position)]
    for op, made, (twin,), base in twins.play(tape, flow, [shift.seed], parts, kind):
        for slot in made:
            if base[slot].layout is not torch.strided or not size(slot):
                continue
            if op and not is_float(slot) and not op.operator.has(*twins.MOVES):
                run.decides |= any(each in run.in_order for each in op.reads)
            if op and size(slot) == 1 and slot in twin.values and not op.operator.view:
                twin.undo(slot, torch.tensor(True))  # a scale for the whole batch, as in quantisation
            elif bool((changed := twin.changed(slot)).any()):
                is_padded = op and op.operator.has(Trait.PADS) and run.in_order.get(op.reads[0]) is False
                if op and _gives_scores(run, op, slot, length):
                    run.scores.add(slot)
                    changed = twins.project(changed, changed.ndim - 2)
                axis = _axis_in_order(changed, length, position)
                run.in_order[slot] = not is_padded and axis is not None
                run.time |= (
                    {slot: axis}
                    if axis is not None and slot.shape[axis] == length and slot not in run.scores
                    else {}
                )
        if prediction in made:
            run.moved = _by_position(twin.distance(prediction), shift)
            scale = float(base[prediction].detach().abs().nan_to_num(0, 0, 0).max())
            run.noise = max(
                1e-4 * float(run.moved.max()), max(1e-5, 2 * torch.finfo(prediction.dtype).eps) * scale
            )
            break
    return run


def _gives_scores(run: _Run, op: Op, slot: Slot, length: int) -> bool:
    changed = [each for each in op.reads if each in run.in_order]
    is_product = op.operator.has(Trait.MIXING) and not op.operator.has(Trait.LAYER, Trait.ATTENTION)
    has_scores = not run.scores.isdisjoint(changed)
    return slot.shape[-2:] == (length, length) and (
        len(changed) > 1 and not has_scores if is_product else has_scores
    )


def _axis_in_order(changed: Tensor, length: int, position: int) -> int | None:
    """Time may share an axis with the batch, on either side of it, or have been pooled."""
    for axis, count in enumerate(changed.shape):
        hit = twins.project(changed, axis)
        if count % length == 0 and not hit.view(-1, length)[:, :position].any():
            return axis
        if not hit[: ceil(position * count / length)].any():
            return axis
    return None


def _by_position(values: Tensor, shift: Shift) -> Tensor:
    """One number for each target, with time first."""
    classes = shift.scored.classes
    return (values if classes is None else values.amax(classes)).reshape(shift.shape).movedim(shift.time, 0)


def _leak(tape: Tape, flow: Flow, shift: Shift, run: _Run, signs: dict[Op, _Sign]) -> FutureSeen | None:
    early, prediction = run.position + 1 - (shift.by or 1), shift.scored.prediction
    if run.moved is None or early < 1 or not bool((run.moved[:early] > run.noise).any()):
        return None
    # A prefix model's prompt may see ahead, and the loss gives its positions no gradient.
    if (gradient := player.gradients(tape, [prediction]).get(prediction)) is None:
        return None
    moved = (run.moved * (_by_position(gradient.abs(), shift) > 0))[:early].reshape(early, -1).amax(1)
    length = shift.seed.shape[shift.axis]
    if float(moved.max()) <= run.noise or not (path := _path(flow, run, prediction)):
        return None
    scores = run.scores_in(path)
    masked = [op for op in scores or path[:1] if op in signs and not op.operator.has(Trait.PADS)]
    call = next(iter([*masked, *(op for op in scores if op.operator.has(Trait.SOFTMAX)), path[0]]))
    causal = (op for op in signs if op.reads and run.in_order.get(op.reads[0]) and signs[op].length == length)
    sign = call if masked else next(causal, None)
    if sign is None and shift.by is None:
        return None
    _, mask, adds = signs[call] if masked else _Sign(length)
    noises = (slot for op, _ in flow.after(path[0]) for slot in op.reads if slot.is_noise)
    tape.trials += _trials(flow, run, path, call, length)
    return FutureSeen(
        call=call.describe(tape.step),
        data=flow.describe(shift.seed, tape.step),
        axis=shift.axis,
        size=length,
        position=run.position,
        earlier=int(moved.argmax()),
        change=float(moved.max()),
        shift=shift.by,
        sign=sign.describe(tape.step) if sign else None,
        is_masked=bool(masked),
        mask=flow.describe(mask, tape.step) if mask else None,
        mask_adds=adds,
        is_sampled=any(length not in slot.shape for slot in noises),
    )


def _trials(flow: Flow, run: _Run, path: list[Op], call: Op, length: int) -> Iterator[Trial]:
    """From an operand that is still in order, to the first result that has one axis of time again."""
    later = [op.made[0] for op in path[max(path.index(call), len(run.scores_in(path))) :]]
    results = [slot for slot in later if length in slot.shape]
    plain = [slot for slot in results if slot.shape.count(length) == 1]
    for seed, result in product(_in_order(flow, run, path[0]), dict.fromkeys([*results[:1], *plain[:1]])):
        axis, axes = run.time[seed], [at for at, each in enumerate(result.shape) if each == length]
        if axis is not None and (len(axes) == 1 or axis in axes):
            ops, at = flow.between(seed, result), axis if axis in axes else axes[0]
            yield Trial("future-leak", call, ops, seed, [result], axis, run.position, at)


def _in_order(flow: Flow, run: _Run, first: Op) -> list[Slot]:
    """The nearest tensors before a call that have an axis of time. A padded one or a score has none."""
    behind = list(dict.fromkeys(first.reads))
    for slot in behind:  # it grows as it is walked
        if run.time.get(slot) is None and slot in flow.makers and len(behind) < 32:
            behind += [each for each in dict.fromkeys(flow.makers[slot].reads) if each not in behind]
    return [slot for slot in behind if is_float(slot) and run.time.get(slot) is not None][:3]


def _path(flow: Flow, run: _Run, slot: Slot | None) -> list[Op]:
    """The calls that lead to a slot with their results out of order, from the first."""
    order, path = {op: at for at, op in enumerate(flow.ops)}, []
    while slot is not None and slot in flow.makers:
        path.append(op := flow.makers[slot])
        spoiled = (each for each in op.reads if run.in_order.get(each) is False and each in flow.makers)
        slot = min(spoiled, key=lambda each: order[flow.makers[each]], default=None)
    return path[::-1]
