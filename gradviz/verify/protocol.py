"""The lines of JSON that pass between a scratch process and the process that started it."""

from msgspec import Struct

from gradviz.verify.program import Program
from gradviz.verify.results import Replay


class Request(Struct, frozen=True):
    """The run ends early after `steps` steps of its last part, or with the first step after `deadline`.

    Its changes to files go under `folder`.
    """

    program: Program
    fixed: bool
    steps: int
    deadline: float
    folder: str


class Progress(Struct, frozen=True, tag=True):
    """`part` is such as "cell 3", or None while the process starts. `step` is None in untraced code."""

    fixed: bool
    part: str | None = None
    step: int | None = None


class Failed(Struct, frozen=True, tag=True):
    reason: str


Message = Progress | Replay | Failed
