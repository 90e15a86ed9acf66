"""What a deep trace keeps of each tensor, so that two runs can be compared after their tensors are gone."""

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, TypeVar, final

import msgspec
from msgspec import Struct

from gradviz.model.places import Place
from gradviz.model.records import Value

T = TypeVar("T")

DETAILED_STEPS = 100
MAX_RESULTS, MAX_ENTRIES = 20_000, 40_000
"""In one step. The rest of the room is for its losses, gradients and updates."""
MAX_UNPACKED = 16 * 2**20
UNKNOWN = -1
"""An operand that has no entry."""

_PRINT = struct.Struct("<ifd")


class Print(NamedTuple):
    """`digest` changes with any bit. `projection` is a sum with fixed random weights, so the gap between two
    projections is about the norm of the tensors' difference."""

    digest: int
    norm: float
    projection: float


_NO_PRINT = Print(0, -1.0, 0.0)


class Role(IntEnum):
    PARAMETER = 0
    INPUT = 1
    RESULT = 2
    LOSS = 3
    GRADIENT = 4
    UPDATE = 5


class Entry(Struct, array_like=True):
    """One state of one tensor in a step. `operands` index the earlier entries that it was computed from.

    It `is_learned` if it depends on a parameter, and `is_carried` if an earlier step had it. The print of
    its gradient is from the first pass that reached it, whose loss is the entry `backward`.
    """

    role: Role
    operands: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    arguments: str = ""
    is_learned: bool = False
    has_graph: bool = False
    is_carried: bool = False
    backward: int = UNKNOWN
    call: int = 0


class Call(Struct, frozen=True, array_like=True):
    """What made an entry. `operator` is the same for all its spellings. `place` is an index.

    With `is_outside` it is only the first use, and with `is_gradient` a reading of `.grad` after a pass.
    """

    operator: str
    text: str
    name: str | None
    module: str | None
    place: int
    draws: bool
    is_custom: bool
    is_in_library: bool
    is_outside: bool
    is_gradient: bool


class Table(Struct, frozen=True):
    calls: list[Call]
    places: list[Place]


class StepPrints(Struct, frozen=True, array_like=True):
    """`plan` indexes the packed entries. `prints` has two for each: of its value, and of its gradient."""

    step: int
    is_detailed: bool
    plan: int
    prints: bytes


class Fingerprints(Struct, frozen=True, kw_only=True):
    """Of a deep trace, for comparing it with another. Only gradviz reads the packed parts."""

    table: bytes
    plans: tuple[bytes, ...]
    steps: tuple[StepPrints, ...]


@final
@dataclass(slots=True, eq=False)
class Fingerprinted:
    """A fact: a step's entries, with the record and two prints of each. Unless it `is_detailed`, it has no
    results of operations."""

    step: int
    is_detailed: bool
    entries: list[Entry]
    values: list[Value]
    prints: list[Print | None]


def pack(data: object) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(data))


def unpack(packed: bytes, kind: type[T]) -> T:
    """ValueError if it is damaged, or unpacks to more than any trace has."""
    try:
        return msgspec.msgpack.decode(zlib.decompressobj().decompress(packed, MAX_UNPACKED), type=kind)
    except (zlib.error, msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"its fingerprints are damaged: {error}") from None


def pack_prints(prints: Sequence[Print | None]) -> bytes:
    return zlib.compress(b"".join(_PRINT.pack(*each or _NO_PRINT) for each in prints), 1)


def unpack_prints(packed: bytes, count: int) -> list[Print | None]:
    try:
        content = zlib.decompressobj().decompress(packed, count * _PRINT.size + 1)
    except zlib.error:
        content = b"?"
    if len(content) != count * _PRINT.size:
        raise ValueError("its fingerprints are damaged: they do not match their operations")
    return [Print(*each) if each[1] >= 0 else None for each in _PRINT.iter_unpack(content)]
