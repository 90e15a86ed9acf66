"""Measures what is given to torch's loss functions."""

import inspect
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from gradviz.capture.measure import layout, numbers, ranges
from gradviz.capture.probes.retained_graphs import GraphCount
from gradviz.capture.record import Call, Values
from gradviz.capture.schedule import Schedule
from gradviz.model.facts import Alignment, Distribution, LossCall
from gradviz.model.operators import Trait
from gradviz.model.records import Site, Value

CALLS_PER_ROUND = 2
MAX_AXES = 5


@dataclass(eq=False)
class LossWatch:
    _schedule: Schedule
    _values: Values
    _graphs: GraphCount

    def __post_init__(self) -> None:
        self._measured: Counter[Site] = Counter()
        self.waiting: list[LossCall] = []
        self._unspent = 0

    def note(self, value: Value, call: Call) -> None:
        """Losses that pile up with no backward are a reason to count the graphs that are kept."""
        may_be_empty = value.total == 0 and call.kwargs.get("reduction") == "sum"  # its mean is taken later
        is_news = may_be_empty or (value.taint is not None and not value.taint.reported)
        if self._schedule.measures_loss(value.site) or is_news or value.op.has(Trait.ALIGNING_LOSS):
            self._measure(value, call)
        if value.requires_grad:
            self._unspent += 1
            if self._schedule.counts_graphs_at_loss(self._unspent, value):
                self._graphs.take()

    @numbers.if_readable
    def _measure(self, value: Value, call: Call) -> None:
        if self._measured[value.site] >= CALLS_PER_ROUND or not inspect.isfunction(call.func):
            return
        self._measured[value.site] += 1
        given = {**dict(zip(_parameters(call.func), call.args, strict=False)), **call.kwargs}
        is_ctc = value.op.has(Trait.ALIGNING_LOSS)
        scores, target = call.args[:2]
        with_axes = not value.op.has(Trait.DISTANCE_LOSS)
        if (prediction := self._distribution(scores, value, with_axes)) is None:
            return
        class_axis = scores.dim() - 1 if is_ctc else min(1, scores.dim() - 1)
        reduction = "none" if given.get("reduce") is False else str(given.get("reduction", "mean"))
        loss = LossCall(
            value, prediction, self._distribution(target, value, with_axes), class_axis, reduction
        )
        loss.log_target = bool(given.get("log_target"))
        if (labels := loss.target) and labels.low == labels.high == given.get("ignore_index"):
            loss.ignored_label = int(labels.low)
        loss.alignment = _alignment(given) if is_ctc else None
        self.waiting.append(loss)

    def take(self) -> list[LossCall]:
        waiting, self.waiting = self.waiting, []
        self._measured.clear()
        self._unspent = 0
        return waiting

    def _distribution(self, tensor: object, loss: Value, with_axes: bool) -> Distribution | None:
        plain = layout.dense(tensor) if isinstance(tensor, Tensor) else None
        if plain is None or not isinstance(tensor, Tensor) or plain.numel() == 0:
            return None
        found = Distribution(self._values.value_of(tensor, loss.site), *ranges.of_elements(plain))
        if with_axes and tensor.is_floating_point() and 0 < plain.dim() <= MAX_AXES:
            axes = range(plain.dim())
            # Logits span both signs, which rules out either normalisation without a pass per axis.
            if found.low >= 0:
                found.sums = tuple(ranges.of_sums(plain, axis) for axis in axes)
            if found.high <= 1e-2 or loss.op.has(Trait.TAKES_LOG_PROBABILITIES):
                found.exp_sums = tuple(ranges.of_sums(plain, axis, exponentiate=True) for axis in axes)
        return found


@cache
def _parameters(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _alignment(given: dict[str, Any]) -> Alignment:
    frames, lengths = (
        torch.as_tensor(given[name]).reshape(-1).tolist() for name in ("input_lengths", "target_lengths")
    )
    targets, blank = given["targets"], int(given.get("blank", 0))
    if targets.dim() == 2:
        rows = [row[:length] for row, length in zip(targets.tolist(), lengths, strict=True)]
    else:
        rows = [row.tolist() for row in targets[: sum(lengths)].split(lengths)]
    # A doubled label needs a blank frame between its halves.
    needed = tuple(len(row) + sum(a == b for a, b in pairwise(row)) for row in rows)
    with_blank = tuple(index for index, row in enumerate(rows) if blank in row)
    return Alignment(tuple(frames), needed, with_blank, blank, bool(given.get("zero_infinity")))
