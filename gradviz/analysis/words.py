"""Small pieces of English for findings."""

import math
from collections.abc import Iterable, Sequence
from enum import Enum
from itertools import groupby

from gradviz.model.operators import Operator
from gradviz.source.names import shorten


def code(text: str) -> str:
    return "`" + shorten(text).replace("`", "'") + "`"


def listed(items: Iterable[str], most: int = 3, noun: str = "more") -> str:
    """`a`, `a and b`, or `a, b, c and 4 more`."""
    found = list(dict.fromkeys(items))
    if len(found) > most + 1:
        found = [*found[:most], f"{len(found) - most} {noun}"]
    return " and ".join(filter(None, [", ".join(found[:-1]), *found[-1:]]))


def listed_code(names: Iterable[str], most: int = 3) -> str:
    return listed(map(code, names), most)


def counted(count: int, noun: str) -> str:
    return (
        f"{count:,} {noun}"
        if count == 1
        else f"{count:,} {noun}{'es' if noun.endswith(('s', 'ch')) else 's'}"
    )


def agreeing(items: Sequence[object], one: str, several: str) -> str:
    return one if len(items) == 1 else several


def function(op: Operator) -> str:
    return op.family.removeprefix("linalg_").removeprefix("special_")


def samples(indices: Sequence[int]) -> str:
    return f"{agreeing(indices, 'sample', 'samples')} {listed(map(str, indices), 6)}"


def stretches(numbers: Iterable[int]) -> list[range]:
    """The numbers in order, with those that follow each other together."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])]
    return [range(run[0], run[-1] + 1) for run in runs]


def stretch(numbers: range) -> str:
    return f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0])


def number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Inf" if value > 0 else "-Inf"
    return f"{value + 0.0:.4g}"


def rounded(value: float) -> str:
    """To three digits, which is as much as a noisy reading has."""
    if not math.isfinite(value) or not value:
        return number(value)
    text = f"{value:#.3g}".removesuffix(".") if 1 <= abs(value) < 10 else f"{value:.3g}"
    return text.replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def between(low: float, high: float, joint: str = "to") -> str:
    return number(low) if number(low) == number(high) else f"{number(low)} {joint} {number(high)}"


def shape(sizes: Sequence[int]) -> str:
    return str(list(sizes))


def size_in_bytes(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} PB"


class Cause(Enum):
    """A kind's closed set of causes. Code goes by the member, whose texts are filled in only for display."""

    def __init__(self, why: str, advice: str) -> None:
        self.why, self.advice = why, advice
