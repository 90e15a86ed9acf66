"""Where any two traces part, as far as their norms and losses show."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

from gradviz.analysis import words
from gradviz.comparing import changes, curves, routines
from gradviz.comparing.names import MAX_NAMES, Names
from gradviz.comparing.operations import Parting
from gradviz.comparing.origins import JUMP
from gradviz.comparing.steps import ROUNDING
from gradviz.model.comparison import Change, Difference, Stage
from gradviz.model.history import LayerHistory, Reading
from gradviz.model.places import Place
from gradviz.model.trace import TraceData

SMALL = 1e-4
"""What rounding can do to a norm or a loss in single precision."""
_STAGES: tuple[Stage, ...] = ("forward", "gradient", "update")


@dataclass(frozen=True)
class _Gap:
    """Two readings of `what` that differ."""

    step: int
    stage: Stage
    what: str
    name: str | None
    place: Place | None
    a: Reading
    b: Reading
    is_layer: bool = False

    @property
    def size(self) -> float:
        return _relative(self.a, self.b)


def search(a: TraceData, b: TraceData, names: tuple[Names, Names], changed: list[Change]) -> Parting | None:
    """None if the runs have no step in common."""
    common = sorted({*a.history.steps} & {*b.history.steps})
    if not common:
        return None
    found = Parting(f"the losses and each layer's gradient in {words.counted(len(common), 'step')}")
    found.real = _other_start(a, b, names)
    gaps: dict[int, list[_Gap]] = {}
    for gap in () if found.real else (*_of_objectives(a, b), *_of_layers(a, b, names)):
        gaps.setdefault(gap.step, []).append(gap)
    dtypes = (name for change in changed if change.topic == "dtype" for name in (change.a, change.b))
    small = max([SMALL, *(ROUNDING.get(name or "", 0.0) for name in dtypes)])
    # Other operations may compute the same, but other settings do not.
    if any(
        each.topic in ("model", "mode", "optimizer") and each.setting != changes.OPERATIONS
        for each in changed
    ):
        small = 0.0
    for ours, theirs in zip(curves.objectives(a), curves.objectives(b), strict=False):
        common = sorted({*common} | ({*ours.steps} & {*theirs.steps}))
    drift = 0.0
    for before, step in zip([None, *common], common, strict=False):
        here = gaps.get(step, [])
        # Rounding grows, and across a stretch without readings it may have grown to any size.
        least = max(small, JUMP * drift) if not drift or before == step - 1 else math.inf
        if real := [gap for gap in here if gap.size > least]:
            found.real = _describe(real, before, b, is_rounding=False)
            departure = routines.first_departure(a.history, b.history)
            if departure and _accounts_for(departure, real, before):
                found.real = routines.describe(departure, found.real, (a.history, b.history))
            break
        if here:
            found.rounding = found.rounding or _describe(here, before, b, is_rounding=True)
            drift = max(drift, *(gap.size for gap in here))
    return found


def _accounts_for(departure: routines.Departure, gaps: list[_Gap], before: int | None) -> bool:
    """Other passes can come to the same end, as micro-batches do, so they count only just before a gap.

    What became of the gradients may show only in the next step. A layer's first output comes before all that.
    """
    step = gaps[0].step
    earliest = 0 if before is None else before + (departure.a.passes != departure.b.passes)
    has_other_output = any(gap.is_layer and gap.stage == "forward" for gap in gaps)
    return earliest <= departure.step <= step - has_other_output


def _other_start(a: TraceData, b: TraceData, names: tuple[Names, Names]) -> Difference | None:
    if not (a.setup and b.setup):
        return None
    ours, theirs = changes.members(a.setup, names[0]), changes.members(b.setup, names[1])
    pairs = [(ours[path], other) for path, other in theirs.items() if path in ours]
    differing = [
        (first, second)
        for first, second in pairs
        if first.norm is not None and second.norm is not None
        if _relative(first.norm, second.norm) > max(map(_rounding_of, (first, second)))
    ]
    if not differing:
        return None
    (first, second), shown = differing[0], [second.name for _, second in differing]
    layer = next((each for each in b.history.layers if each.name == second.name), None)
    layers = words.listed(map(words.code, shown), 2, "more layers")
    norms = f"{_number(first.norm)} in A and {_number(second.norm)} in B"
    return Difference(
        step=0,
        stage="parameters",
        names=tuple(shown[:MAX_NAMES]),
        place=b.history.place(layer.place if layer else None) or Place(),
        title=f"the parameters of {layers} began with other values",
        notes=(f"the norm of those of {words.code(second.name)} is {norms}",),
    )


def _rounding_of(member: changes.Member) -> float:
    """Casting moves a norm much less than it moves an element."""
    return max(SMALL, ROUNDING.get(member.settings.get("dtype", ""), 0.0) / 10)


def _of_objectives(a: TraceData, b: TraceData) -> Iterator[_Gap]:
    for ours, theirs in zip(curves.objectives(a), curves.objectives(b), strict=False):
        name, least = words.code(theirs.name) if theirs.name else "the loss", _unit(ours.loss, theirs.loss)
        for step, x, y in _differing(ours.steps, ours.loss, theirs.steps, theirs.loss, least):
            yield _Gap(step, "forward", name, theirs.name, theirs.place, x, y)
        for step, x, y in _differing(ours.steps, ours.learning_rate, theirs.steps, theirs.learning_rate, 0.0):
            yield _Gap(step, "update", "the learning rate", theirs.optimizer, theirs.place, x, y)


def _of_layers(a: TraceData, b: TraceData, names: tuple[Names, Names]) -> Iterator[_Gap]:
    """Outputs in the order of the forward pass, and gradients in that of backward."""
    pairs = _layer_pairs(a, b, names)
    series: list[tuple[Stage, str, str, str]] = [
        ("forward", "the scale of the output of", "activation_scale", "activation_steps"),
        ("gradient", "the gradient of", "gradient_norm", "steps"),
        ("update", "the update of", "update_ratio", "steps"),
    ]
    for stage, what, field, axis in series:
        least = _unit(*([each for pair in pairs for each in getattr(pair[run], field)] for run in (0, 1)))
        for first, second in reversed(pairs) if stage == "gradient" else pairs:
            readings = (
                getattr(a.history, axis),
                getattr(first, field),
                getattr(b.history, axis),
                getattr(second, field),
            )
            for step, x, y in _differing(*readings, least, counts_absence=stage == "gradient"):
                yield _Gap(
                    step,
                    stage,
                    f"{what} {words.code(second.name)}",
                    second.name,
                    b.history.place(second.place),
                    x,
                    y,
                    True,
                )


def _layer_pairs(
    a: TraceData, b: TraceData, names: tuple[Names, Names]
) -> list[tuple[LayerHistory, LayerHistory]]:
    """A layer that is frozen in one run has no row there."""
    ours, theirs = (
        {rename(each.name): each for each in run.history.layers}
        for run, rename in zip((a, b), names, strict=True)
    )
    for run, rename, rows, others in ((a, names[0], ours, theirs), (b, names[1], theirs, ours)):
        for path, member in changes.members(run.setup, rename).items() if run.setup else ():
            if path in others and path not in rows and not run.history.omitted_layers:
                none = (None,) * len(run.history.steps)
                rows[path] = LayerHistory(name=member.name, gradient_norm=none, update_ratio=none)
    return [(ours[path], theirs[path]) for path in ours | theirs if path in ours and path in theirs]


def _differing(
    steps_a: Sequence[int], a: Sequence[Reading], steps_b: Sequence[int], b: Sequence[Reading], least: float,
    counts_absence: bool = False,
) -> Iterator[tuple[int, Reading, Reading]]:  # fmt: skip
    ours = dict(zip(steps_a, a, strict=False))
    for step, theirs in zip(steps_b, b, strict=False):
        is_read = step in ours and (counts_absence or None not in (ours[step], theirs))
        if is_read and ours[step] != theirs and _relative(ours[step] or 0.0, theirs or 0.0) > least:
            yield step, ours[step], theirs


def _unit(*runs: Iterable[Reading]) -> float:
    """The relative size of the last digit that both runs kept. A saved output may have fewer than a file."""
    kept = ({each for each in run if isinstance(each, float)} for run in runs)
    digits = (max((len(Decimal(repr(each)).as_tuple().digits) for each in run), default=0) for run in kept)
    return 10.0 ** (1 - max(min(digits), 3))


def _relative(a: Reading, b: Reading) -> float:
    if isinstance(a, float | int) and isinstance(b, float | int):
        return abs(a - b) / max(abs(a), abs(b)) if a != b else 0.0
    return 1.0


def _describe(gaps: list[_Gap], before: int | None, b: TraceData, is_rounding: bool) -> Difference:
    stage = min((gap.stage for gap in gaps), key=_STAGES.index)
    first, *others = [gap for gap in gaps if gap.stage == stage]
    inner = next((gap for gap in (first, *others) if gap.is_layer), None)
    notes = []
    if inner is not None and inner is not first:
        notes.append(f"the first layer that shows it: {_sentence(inner)}")
    elif inner is None and (gradients := [gap for gap in gaps if gap.stage == "gradient"]):
        inner = max(gradients, key=lambda gap: gap.size)
        notes.append(f"the layer that shows it most: {_sentence(inner)}")
    if before is not None and before < first.step - 1:
        notes.append(f"the runs agreed in step {before}, and kept no readings in common between the two")
    if stage == "forward" and not is_rounding:
        causes = "the data, the last update" if first.step else "the data"
        notes.append(f"norms cannot tell whether {causes} or the forward pass differs; two deep traces can")
    place = (inner if inner and inner.place and stage == inner.stage else first).place
    if stage == "update" and b.setup:
        named = (
            each for each in b.setup.optimizers if each.name == first.name or len(b.setup.optimizers) == 1
        )
        place = next((each.place for each in named), place)
    return Difference(
        step=first.step,
        stage=stage,
        names=tuple(dict.fromkeys(gap.name for gap in (inner, first, *others) if gap and gap.name))[
            :MAX_NAMES
        ],
        place=place or next((loss.place for loss in b.health.losses), Place()),
        title=_sentence(first),
        notes=tuple(notes),
        size=float(f"{first.size:.2g}"),
        is_rounding=is_rounding,
    )


def _sentence(gap: _Gap) -> str:
    digits = min(max(math.ceil(-math.log10(gap.size)) + 2, 4), 7)
    return f"{gap.what} is {_number(gap.a, digits)} in A and {_number(gap.b, digits)} in B"


def _number(reading: Reading, digits: int = 6) -> str:
    return (
        "missing"
        if reading is None
        else "NaN or Inf"
        if isinstance(reading, str)
        else f"{reading:.{digits}g}"
    )
