"""What two runs, A and B, have in common and where they part. Backticks enclose the user's code."""

from typing import Literal

from msgspec import Struct

from gradviz.model.history import Reading
from gradviz.model.places import Place

Stage = Literal["parameters", "input", "forward", "gradient", "update"]


class Difference(Struct, frozen=True, kw_only=True):
    """`place` is in B, unless only A has the operation; `other_place` is A's, where that is another line.

    `size` is about the norm of the difference over that of the values, or null where that has no meaning.
    `inputs_equal` is null if it is not known. One that `is_rounding` is no larger than rounding makes.
    """

    step: int
    stage: Stage
    names: tuple[str, ...]
    place: Place
    run: Literal["A", "B"] = "B"
    other_place: Place | None = None
    title: str
    notes: tuple[str, ...] = ()
    size: float | None = None
    inputs_equal: bool | None = None
    is_rounding: bool = False


class Change(Struct, frozen=True, kw_only=True):
    """A setting that `count` modules or the like, of which these are the first `names`, have differently."""

    topic: Literal["model", "mode", "dtype", "optimizer", "run", "version"]
    names: tuple[str, ...] = ()
    count: int = 0
    setting: str
    a: str | None
    b: str | None


class Curve(Struct, frozen=True, kw_only=True):
    steps: tuple[int, ...] = ()
    values: tuple[Reading, ...] = ()


class CurvePair(Struct, frozen=True, kw_only=True):
    title: str
    is_logarithmic: bool = False
    a: Curve
    b: Curve


class Run(Struct, frozen=True, kw_only=True):
    label: str
    verdict: str


class ComparisonData(Struct, frozen=True, kw_only=True):
    """`first` is the first real difference, or else the first of rounding, or null if none was seen.

    `rounding` came before a real one. `limits` say what could not be compared.
    """

    a: Run
    b: Run
    verdict: str
    first: Difference | None
    rounding: Difference | None = None
    changes: tuple[Change, ...] = ()
    omitted_changes: int = 0
    curves: tuple[CurvePair, ...] = ()
    notes: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()
