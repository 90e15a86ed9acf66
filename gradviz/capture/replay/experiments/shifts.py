"""Finds losses whose targets are the model's own input, a few positions on."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from gradviz.capture.replay.flow import Flow, is_float, size
from gradviz.capture.replay.player import Player
from gradviz.capture.replay.tape import Slot, Tape, needed
from gradviz.model.operators import Trait

MIN_LENGTH, MAX_SHIFT, MAX_CHANNELS, MIN_MATCHES = 4, 4, 16, 8
MAX_COMPARED = 8


class Scored(NamedTuple):
    """A prediction that is set against a target. It has one more axis if it has `classes`."""

    prediction: Slot
    target: Slot
    classes: int | None


class Shift(NamedTuple):
    """Seen in this `shape`, the target has time along `time`, as the `seed` has along `axis`."""

    seed: Slot
    axis: int
    scored: Scored
    shape: tuple[int, ...]
    time: int
    by: int | None


def scored(flow: Flow) -> list[Scored]:
    found = []
    for op in flow.ops:
        if len(op.reads) > 1 and op.operator.has(Trait.LOSS, Trait.SUBTRACTION, Trait.GATHERS):
            prediction, target = sorted(op.reads[:2], key=lambda slot: slot not in flow.learned)
            is_pair = (
                prediction in flow.learned and prediction not in flow.weights and target not in flow.learned
            )
            if is_pair and size(prediction) == size(target) and is_float(target):
                found.append(Scored(prediction, target, None))
            elif is_pair and op.operator.has(Trait.CLASS_LOSS, Trait.GATHERS) and len(prediction.shape) > 1:
                classes = 1 if op.operator.is_loss else -1
                if size(prediction) == size(target) * prediction.shape[classes]:
                    found.append(Scored(prediction, target, classes))
    return found[-MAX_COMPARED:]


def layouts(seed: Slot, axis: int, pair: Scored) -> Iterator[tuple[Shift, int | None]]:
    """The ways in which the target can be laid out like the seed, or like one index of another axis of it."""
    length = seed.shape[axis]
    for dropped in (None, *(each for each in range(1, len(seed.shape)) if each != axis)):
        shape = [each for at, each in enumerate(seed.shape) if at != dropped]
        time = axis - (dropped is not None and dropped < axis)
        shape[time], rest = divmod(size(pair.target), prod(shape) // length)
        if not rest and max(length - MAX_SHIFT, MIN_LENGTH - 1) <= shape[time] <= length:
            yield Shift(seed, axis, pair, tuple(shape), time, None), dropped


def find(tape: Tape, flow: Flow) -> list[Shift]:
    """At most one for each way in: the earliest form of the data that lines up with the targets."""
    pairs, chains, found = scored(flow), [chain[:8] for chain in flow.entries()[:MAX_COMPARED]], {}
    with Player(tape, graph=False) as player:
        wanted = [*(pair.target for pair in pairs), *(slot for chain in chains for slot in chain)]
        player.run(needed(flow.ops, wanted) if pairs else ())
        for chain in chains if pairs else ():
            matches = [each for seed in chain for each in _matches(player, seed, pairs)]
            whole = [each for each in matches if each.shape[each.time] == each.seed.shape[each.axis]]
            for best in whole[-1:] or matches[:1]:
                found[best.seed] = best
    return list(found.values())


def _matches(player: Player, seed: Slot, pairs: list[Scored]) -> Iterator[Shift]:
    for axis in (axis for axis, length in enumerate(seed.shape) if length >= MIN_LENGTH and size(seed)):
        for layout, dropped in (each for pair in pairs for each in layouts(seed, axis, pair)):
            data, target = player[seed], player[layout.scored.target].reshape(layout.shape)
            for channel in [data] if dropped is None else data.unbind(dropped)[:MAX_CHANNELS]:
                ours, theirs = channel.movedim(layout.time, 0).cpu(), target.movedim(layout.time, 0).cpu()
                by = next((by for by in range(MAX_SHIFT + 1) if _is_shifted(ours, theirs, by)), 0)
                if by:
                    yield Shift(*layout[:-1], by)
                    return


def _is_shifted(data: Tensor, target: Tensor, by: int) -> bool:
    count = min(len(data) - by, len(target))
    data, target = data[by : by + count], target[:count]
    counted = torch.ones_like(target, dtype=torch.bool) if target.is_floating_point() else target >= 0
    return int(counted.sum()) >= MIN_MATCHES and bool((data == target)[counted].all())
