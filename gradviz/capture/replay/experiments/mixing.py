"""Changes one sample, and apart from that all the others, and finds the elements that change both times."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradviz.capture.replay.experiments import shifts, twins
from gradviz.capture.replay.flow import Flow, is_float, size
from gradviz.capture.replay.tape import Op, Slot, Tape, Trial
from gradviz.model.experiments import SamplesMixed
from gradviz.model.operators import Trait
from gradviz.source import packages
from gradviz.source.syntax import location

SAMPLE = 1
MAX_MIXES = 8


class _Mix(NamedTuple):
    op: Op
    operand: Slot
    change: float


@dataclass
class _Run:
    """`axes` has, for each slot that holds both parts, the axis that tells them apart, if one does."""

    mixes: list[_Mix] = field(default_factory=list)
    axes: dict[Slot, int | None] = field(default_factory=dict)
    reached: set[Slot] = field(default_factory=set)


def test(tape: Tape, call: Op) -> Iterator[SamplesMixed | str]:
    flow = Flow(tape.ops, call.roots[0])
    entries = flow.entries()
    known = {chain[-1]: axis for chain in entries if (axis := _batch_axis(chain[-1])) is not None}
    evidence: Any
    if known:
        first = max(known, key=size)
        seeds = {slot: axis for slot, axis in known.items() if slot.batch == first.batch}
        evidence = "loader" if first.batch and first.batch.is_loaded else "indices"
    elif (guess := _largest(flow, entries)) is not None:
        first, seeds, evidence = (
            guess,
            {guess: 0},
            "targets" if len(guess.shape) > 1 + is_float(guess) else "rows",
        )
    else:
        yield "Samples were not tested for mixing: no data that a layer was given shows a batch axis."
        return
    run, count = _play(tape, flow, seeds), first.shape[seeds[first]]
    mixes = {location(mix.op.site): mix for mix in reversed(run.mixes) if _goes_on(flow, mix.op)}
    if mixes and not known:
        if any(shift.seed is first and shift.axis == 1 for shift in shifts.find(tape, flow)):
            evidence = "shift"
        elif _is_batch(tape, flow, first, 1):
            return
    for mix in sorted(mixes.values(), key=run.mixes.index)[:MAX_MIXES]:
        op, shape = mix.op, _prediction(flow, mix.op)
        is_per_sample = bool(shape) and (shape[0] % count == 0 or shape[1:2] == (count,))
        if evidence in ("targets", "rows"):  # else the first axis could be time, or the points of one set
            is_per_sample = shape[:1] == (count,) and (
                evidence == "rows" or (len(shape) <= 2 and shape[1:] != first.shape[1:2])
            )
        reshape = _reshape_before(flow, run, mix.operand)
        for seed in dict.fromkeys((reshape or op).reads):
            if (axis := run.axes.get(seed)) is not None and seed.shape[axis] == count and is_float(seed):
                ops = flow.between(seed, op.made[0])
                tape.trials.append(Trial("batch-mixing", reshape or op, ops, seed, op.made[:1], axis, SAMPLE))
        yield SamplesMixed(
            call=op.describe(tape.step),
            data=flow.describe(first, tape.step),
            axis=seeds[first],
            size=count,
            sample=SAMPLE,
            evidence=evidence,
            operand=mix.operand.shape,
            operand_axis=run.axes.get(mix.operand),
            reshaped_by=reshape.describe(tape.step) if reshape else None,
            change=mix.change,
            uses_parameters=flow.uses_weights(op),
            is_reduced=len(op.reads) == 1 and size(op.made[0]) < size(mix.operand),
            layer=_reaches_layer(flow, op),
            row_per_sample=is_per_sample,
            is_aimed=op.operator.has(Trait.ATTENTION) and not reshape and _is_aimed(flow, run, mix, count),
            leaves=flow.leaves(),
        )


def _batch_axis(slot: Slot) -> int | None:
    if slot.batch is None or (count := len(slot.batch.rows)) <= SAMPLE:
        return None
    axes = [
        axis for axis, length in enumerate(slot.shape[: 1 if slot.batch.is_stacked else 2]) if length == count
    ]
    return axes[0] if len(axes) == 1 else None


def _largest(flow: Flow, entries: list[list[Slot]]) -> Slot | None:
    """The largest data, as it was before any view."""
    found = []
    for slot, *earlier in entries:
        for each in earlier:
            if not flow.makers[slot].operator.view or (size(each), len(each.shape)) != (
                size(slot),
                len(slot.shape),
            ):
                break
            slot = each
        found.append(slot)
    largest = max(found, key=size, default=None)
    is_fit = largest and len(largest.shape) >= 2 and largest.shape[0] > SAMPLE
    return largest if is_fit else None


def _play(tape: Tape, flow: Flow, seeds: dict[Slot, int]) -> _Run:
    def part(is_sample: bool, slot: Slot) -> Tensor:
        return twins.along(slot, seeds[slot], lambda index: (index == SAMPLE) == is_sample)

    run = _Run()
    for op, made, pair, base in twins.play(
        tape, flow, list(seeds), [partial(part, True), partial(part, False)]
    ):
        for slot in made:
            if (op and run.reached.isdisjoint(op.reads) and slot not in seeds) or _is_odd(base[slot]):
                continue
            one, others = (twin.changed(slot) for twin in pair)
            run.reached.add(slot)
            if op is not None and is_float(slot) and bool((both := one & others).any()):
                change = min(float(twin.distance(slot)[both].max()) for twin in pair)
                scale = float(base[slot].detach().abs().nan_to_num(0, 0, 0).max())
                operand = next((each for each in op.reads if each in run.axes), None)
                if operand and change > scale * max(1e-5, 4 * torch.finfo(slot.dtype).eps):
                    run.mixes.append(_Mix(op, operand, change))
                for twin in pair if not op.operator.view else ():  # so that the next mixing shows by itself
                    twin.undo(slot, both)
            elif bool(one.any()) and bool(others.any()):
                apart = (
                    a for a in range(one.ndim) if not (twins.project(one, a) & twins.project(others, a)).any()
                )
                run.axes[slot] = next(apart, None)
    return run


def _is_odd(tensor: Tensor) -> bool:
    return tensor.layout is not torch.strided or not tensor.numel()


def _is_batch(tape: Tape, flow: Flow, data: Slot, axis: int) -> bool:
    """Whether the indices of another axis stay apart all the way to the loss, as those of a batch do."""
    if data.shape[axis] <= SAMPLE:
        return True
    run = _play(tape, flow, {data: axis})
    if any(_reaches_layer(flow, mix.op) for mix in run.mixes):
        return False
    layers = [op for op in flow.ops if flow.uses_weights(op) and not run.reached.isdisjoint(op.reads)]
    return not layers or any(slot in run.axes for slot in layers[-1].made)


def _goes_on(flow: Flow, op: Op) -> bool:
    """Mixing that leads to neither a layer nor one of torch's losses is the loss's own business."""
    return _reaches_layer(flow, op) or _reaches_loss(flow, op)


def _reaches_layer(flow: Flow, op: Op) -> bool:
    return flow.uses_weights(op) or any(flow.uses_weights(later) for later, _ in flow.after(op))


def _reaches_loss(flow: Flow, op: Op) -> bool:
    """As the prediction, and with nothing else mixed in."""
    later = flow.after(op, lambda each: len(each.reads) == 1 and size(each.made[0]) > 1)
    return op.grad and any(each.operator.is_loss and each.reads[0] in through for each, through in later)


def _prediction(flow: Flow, op: Op) -> tuple[int, ...]:
    """The shape in which a call's results come to a loss, or are summed up to one."""
    ends = [
        (not later.operator.is_loss, through[0].shape)
        for later, through in flow.after(op)
        if (later.operator.is_loss or (later.made and size(later.made[0]) == 1)) and size(through[0]) > 1
    ]
    return min(ends, key=lambda end: end[0])[1] if ends else ()


def _is_aimed(flow: Flow, run: _Run, mix: _Mix, count: int) -> bool:
    """Whether attention had no other axis to run along, or was turned to the batch in an axial model."""
    slot: Slot | None = mix.operand
    is_turned = False
    while slot is not None:
        if [length for length in slot.shape if length > 1][:-1] == [count]:
            return True
        if (maker := flow.makers.get(slot)) is None or flow.uses_weights(maker):
            break
        source = next((each for each in maker.reads if each in run.axes), None)
        is_moved = source is not None and maker.operator.view and run.axes.get(slot) != run.axes[source]
        is_turned, slot = is_turned or (is_moved and packages.is_direct(maker.site)), source
    mixing = {each.op for each in run.mixes}
    return is_turned and any(op.operator.has(Trait.ATTENTION) and op not in mixing for op in flow.ops)


def _reshape_before(flow: Flow, run: _Run, slot: Slot | None) -> Op | None:
    """The call since which no axis has told the samples apart."""
    found = None
    while slot is not None and run.axes.get(slot, 0) is None and (maker := flow.makers.get(slot)):
        found, slot = maker, next((each for each in maker.reads if run.axes.get(each, 0) is None), None)
    return found if found and found.operator.view and not found.operator.has(Trait.PICKS_ROWS) else None
