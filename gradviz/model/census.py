"""Facts about memory: the storages that were alive at one moment, and the allocation that failed."""

from dataclasses import dataclass, field
from typing import Literal, final

from msgspec import Struct

from gradviz.model.records import ModuleRecord, OptimizerRecord, Site, Value

Use = Literal["parameters", "gradients", "optimizer", "saved", "other"]
Stage = Literal["forward", "backward", "update", "moving"]

RUNNING = ""
"""As a holder, the calls that are in progress."""
LAST_ERROR = "sys.last_traceback"
"""As a holder, the frames of an earlier exception, which an interactive session keeps."""


@final
class Stored(Struct, eq=False):
    """One storage, with the shape and dtype of the first tensor that was found on it.

    `call` is the first that saved it, or else the one that made or first used it. `savers` has the calls
    of all the nodes that keep it, and it `is_old` if these are all from before this step.
    `holders` are the variables that lead to it, also through a graph. If one holds a tensor on it directly,
    that is its `name`. `values` are the records of the live tensors on it.
    """

    device: str
    bytes: int
    use: Use
    shape: tuple[int, ...] = ()
    dtype: object = None
    module: ModuleRecord | None = None
    call: Value | None = None
    savers: list[Value | None] = []
    is_old: bool = False
    holders: frozenset[str] = frozenset()
    name: str | None = None
    values: list[Value] = []


@final
@dataclass(slots=True, eq=False)
class Census:
    """Unless it `is_whole`, it has only parameters, gradients and optimizer state.

    It `is_partial` if a graph was too large to walk. `held` has the newest tensor of each variable.
    """

    step: int
    stored: list[Stored]
    is_whole: bool = True
    is_partial: bool = False
    held: dict[str, Value] = field(default_factory=dict)


@final
@dataclass(slots=True, eq=False, kw_only=True)
class Exhaustion:
    """An allocation of torch's failed, and the error ended the traced code.

    `requested` is in bytes, where torch tells. `shapes` are those of the failed call's operands, `calls`
    those since the last backward, and `modules` all that are alive.
    """

    site: Site
    stage: Stage
    census: Census
    device: str | None = None
    requested: int | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    module: ModuleRecord | None = None
    optimizer: OptimizerRecord | None = None
    calls: list[Value] = field(default_factory=list)
    modules: list[ModuleRecord] = field(default_factory=list)
    is_deep: bool = False
    observed: bool = True
