"""The lines of JSON that pass between a scratch process and the process that started it."""

from msgspec import Struct

from gradviz.verify.program import Program
from gradviz.verify.results import Replay


class Request(Struct, frozen=True):
    """The run ends early after `steps` steps of its last part, or with the first step after `deadline`."""

    program: Program
    steps: int
    deadline: float


class Position(Struct, frozen=True, tag=True):
    """`part` counts the program's cells from 0."""

    part: int
    step: int | None = None


class Done(Struct, frozen=True, tag=True):
    replay: Replay


class Failed(Struct, frozen=True, tag=True):
    reason: str


Message = Position | Done | Failed
