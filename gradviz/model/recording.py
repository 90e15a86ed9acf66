"""What a trace keeps of a recorded step: a summary of each tensor, and never the tensor."""

from msgspec import Struct

from gradviz.model.places import Place


class TensorSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`recording[key]` fetches it. A call's result has the call's `op`, `place` and `module`.

    `counts` is a histogram of the finite elements, from `low` to `high`, and `bad` has the indices of the
    first that are not finite. Of several `calls` at one place, it is the first with any, or the last.
    """

    key: str
    shape: tuple[int, ...]
    op: str | None = None
    place: Place | None = None
    module: str | None = None
    calls: int = 1
    low: float | None = None
    high: float | None = None
    counts: tuple[int, ...] = ()
    nan: int = 0
    inf: int = 0
    bad: tuple[tuple[int, ...], ...] = ()


class RecordingSummary(Struct, frozen=True, kw_only=True):
    step: int
    tensors: tuple[TensorSummary, ...]
