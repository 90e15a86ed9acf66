"""Finds the samples of a batch without which a NaN or Inf is not born."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from gradviz.capture.replay import births
from gradviz.capture.replay.experiments.twins import project
from gradviz.capture.replay.player import Player
from gradviz.capture.replay.tape import Slot, Tape, nested
from gradviz.model.experiments import BadSamples, Batch
from gradviz.model.findings import Finding

MAX_BATCHES = 4
_LOADING = "_BaseDataLoaderIter.__next__"


def search(tape: Tape, alarm: Finding) -> Iterator[BadSamples]:
    batches: dict[Batch, list[Slot]] = {}
    for slot in dict.fromkeys(slot for op in nested(tape.ops) for slot in op.reads):
        batch = slot.batch
        if batch and batch.is_loaded and slot.copy is not None and slot.shape[:1] == (len(batch.rows),):
            batches.setdefault(batch, []).append(slot)
    birth = births.find(tape, alarm) if batches else None
    is_in_data = birth is None or _LOADING in birth.op.site.wrappers
    for batch, slots in list(batches.items())[-MAX_BATCHES:]:
        count = len(batch.rows)
        if is_in_data:
            masks = (project(~slot.copy.isfinite(), 0) for slot in slots if slot.copy is not None)
            samples = tuple(sorted({index for mask in masks for index in _indices(mask)}))
        else:
            tried = (each for each in _suspects(birth.bad, count) if 0 < len(each) < count) if birth else ()
            cures = (
                each for each in tried if births.find(tape, alarm, partial(_replace, slots, each)) is None
            )
            samples = next(cures, ())
        if samples:
            yield BadSamples(alarm.step, tape.step, samples, batch, is_in_data)
            return


def _suspects(bad: Tensor, count: int) -> Iterator[tuple[int, ...]]:
    """The batch may lie along any axis, alone or merged with another."""
    for axis in (axis for axis, length in enumerate(bad.shape) if length % count == 0):
        hit = project(bad, axis)
        yield from dict.fromkeys((_indices(hit.view(count, -1).any(1)), _indices(hit.view(-1, count).any(0))))


def _indices(mask: Tensor) -> tuple[int, ...]:
    return tuple(mask.nonzero().flatten().tolist())


def _replace(slots: list[Slot], samples: tuple[int, ...], player: Player) -> None:
    others = [index for index in range(slots[0].shape[0]) if index not in samples]
    for slot in slots:
        values = player[slot].data
        values[list(samples)] = values[[others[at % len(others)] for at in range(len(samples))]]
