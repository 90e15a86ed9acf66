"""Looks for the data behind a loss that has leapt."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from gradviz.capture.measure import layout, numbers
from gradviz.capture.record import tensor_of
from gradviz.capture.schedule import Schedule
from gradviz.model.experiments import Batch
from gradviz.model.facts import BackwardPass
from gradviz.model.operators import Trait
from gradviz.model.records import Site, Value
from gradviz.model.training import Outlier

LEAP = 5
STANDS_OUT = 20
MAX_SOURCES = 4
MAX_LOOKS = 32
MAX_ROWS = 8

Use = tuple[Value, Value, Tensor]
"""A call, and a live batch that enters the graph through it."""


@dataclass(eq=False)
class Outliers:
    """A deep trace knows the `batch_of` a tensor."""

    _schedule: Schedule
    batch_of: Callable[[Tensor], Batch | None] = lambda _: None

    def __post_init__(self) -> None:
        self._levels: dict[Site, float] = {}
        self._usual: dict[Hashable, float] = {}
        self._looks = 0
        self._latest: dict[Site, Outlier] = {}

    def examine(self, backward: BackwardPass, is_first: bool) -> None:
        """The first pass at each line shows what data is usual, and then only a leap is worth a wait."""
        loss, level = backward.loss, self._levels.get(backward.site)
        if loss is None or self._looks >= MAX_LOOKS:
            return
        if level is not None or is_first:
            self._levels[backward.site] = abs(loss) if level is None else max(abs(loss), 0.9 * level)
        has_leapt, latest = level and loss > LEAP * level, self._latest.pop(backward.site, None)
        if not (is_first or has_leapt or latest):
            return
        if has_leapt:
            self._schedule.measure_next_update()
        backward.outlier = self.find(backward.site, _sources(backward), is_first, latest)

    @property
    def may_look(self) -> bool:
        return self._looks < MAX_LOOKS

    @numbers.if_readable
    def find(
        self, site: Site, batches: Iterator[Use], is_first: bool = False, latest: Outlier | None = None
    ) -> Outlier | None:
        """With the `latest` that was found at this site, it only looks whether that one was alone."""
        self._looks += 1
        sources = list(islice(batches, MAX_SOURCES))
        peaks = [_peaks_by_row(tensor) for *_, tensor in sources]
        scalars = [
            each for row in peaks for each in ((None, None) if row is None else (row.max(), row.median()))
        ]
        found = numbers.read_all(scalars)
        for (user, source, data), row, peak, middle in zip(
            sources, peaks, found[::2], found[1::2], strict=True
        ):
            if row is None or not peak or middle is None:
                continue
            usual = self._usual.setdefault((user.site, user.module, user.inputs.index(source)), peak)
            if latest is not None:
                latest.was_alone |= user.site is latest.user.site and peak < LEAP * usual
            elif not is_first and peak > STANDS_OUT * usual:
                rows = (
                    (row > STANDS_OUT * usual).nonzero().flatten().tolist()
                    if middle < STANDS_OUT * usual
                    else []
                )
                self._latest[site] = Outlier(
                    source, user, tuple(rows[:MAX_ROWS]), peak, usual, self.batch_of(data)
                )
                return self._latest[site]
        return None


def batches_of(user: Value) -> Iterator[Value]:
    for source in user.inputs if user.requires_grad and not user.op.has(Trait.FILL) else ():
        is_weight = user.op.has(Trait.LAYER, Trait.KEEPS_STATISTICS) and source is not user.inputs[0]
        if not source.requires_grad and not is_weight and source.shape and source.shape[0] > 1:
            yield source


def _sources(backward: BackwardPass) -> Iterator[Use]:
    for user in backward.recent:
        for source in batches_of(user):
            if (tensor := tensor_of(source)) is not None and tensor.is_floating_point():
                yield user, source, tensor


@numbers.if_readable
def _peaks_by_row(tensor: Tensor) -> Tensor | None:
    plain = layout.dense(tensor)
    if plain is None or plain.dim() == 1:
        return None if plain is None else plain.abs().float()
    others = list(range(1, plain.dim()))
    return plain.amax(others).maximum(-plain.amin(others)).float()
