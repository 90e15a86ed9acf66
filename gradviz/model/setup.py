"""How a run was set up, as far as that can differ from another run."""

from dataclasses import dataclass
from typing import final

from msgspec import Struct

from gradviz.model.places import Place
from gradviz.model.records import Leaf, ModuleRecord, OptimizerRecord, Site

Settings = dict[str, str]


class Part(Struct, frozen=True, kw_only=True):
    """Modules, or loose parameters, that are alike. Each has the norm of its parameters before training."""

    settings: Settings
    names: tuple[str, ...]
    norms: tuple[float | None, ...]


class OptimizerSetup(Struct, frozen=True, kw_only=True):
    """`place` is that of its first step."""

    name: str
    settings: Settings
    place: Place


class Setup(Struct, frozen=True, kw_only=True):
    """Each part is as it was when it first took part in a step. `run` has torch's own settings."""

    versions: Settings
    run: Settings
    parts: tuple[Part, ...]
    optimizers: tuple[OptimizerSetup, ...]


@final
@dataclass(slots=True, eq=False)
class Described:
    """A fact: the settings of what has just taken part for the first time."""

    versions: Settings
    run: Settings
    parts: dict[ModuleRecord | Leaf, tuple[Settings, float | None]]
    optimizers: dict[OptimizerRecord, tuple[Settings, Site]]
