"""Finds the samples of a batch without which a NaN or Inf is not born."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from gradviz.capture.replay import births
from gradviz.capture.replay.births import Birth
from gradviz.capture.replay.experiments import compiled
from gradviz.capture.replay.experiments.twins import project
from gradviz.capture.replay.player import Player
from gradviz.capture.replay.tape import Slot, Tape, needed, nested, reads_of
from gradviz.model.experiments import BadSamples, Batch
from gradviz.model.findings import Finding

MAX_BATCHES = 4
_LOADING = "_BaseDataLoaderIter.__next__"


def search(tape: Tape, alarm: Finding) -> Iterator[BadSamples]:
    batches: dict[Batch, list[Slot]] = {}
    reads = [slot for call in tape.compiled for slot in (*call.invocation.reads, *call.inputs)]
    for slot in dict.fromkeys([*(slot for op in nested(tape.ops) for slot in op.reads), *reads]):
        batch = slot.batch
        if batch and batch.is_loaded and slot.copy is not None and len(batch.rows) in (1, *slot.shape[:1]):
            batches.setdefault(batch, []).append(slot)

    def find(prepare: Callable[[Player], None] = lambda _: None) -> Birth | None:
        if tape.eager:
            return compiled.run(tape, tape.eager[0], alarm.phase == "backward", prepare)[1]
        return births.find(tape, alarm, prepare)

    birth = find() if batches else None
    is_in_data = birth is None or _LOADING in birth.op.site.wrappers
    for batch, slots in list(batches.items())[-MAX_BATCHES:]:
        count = len(batch.rows)
        if birth is None or is_in_data:
            masks = (~slot.copy.isfinite() for slot in slots if slot.copy is not None)
            hits = (each.reshape(count, -1).any(1) for each in masks)
            samples = tuple(sorted({index for hit in hits for index in _indices(hit)}))
        elif count == 1:
            operands = tape.eager[0].invocation.reads if tape.eager else birth.op.reads
            behind = {*operands, *(slot for op in needed(tape.ops, operands) for slot in reads_of(op))}
            samples = () if behind.isdisjoint(slots) else (0,)
        else:
            tried = (each for each in _suspects(birth.bad, count) if 0 < len(each) < count)
            samples = next((each for each in tried if find(partial(_replace, slots, each)) is None), ())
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
