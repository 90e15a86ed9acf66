"""Groups parameters into layers, and works out each layer's readings in one step."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache

from gradviz.model.history import Reading, rounded
from gradviz.model.places import Place
from gradviz.model.records import Leaf, Site
from gradviz.model.training import LayerOutput
from gradviz.source import places

Layers = dict[str, list[Leaf]]


def grouped(leaves: Iterable[Leaf], outputs: Iterable[LayerOutput]) -> Layers:
    """Leaves by module, in the order of their first use. A tied weight is in each layer that uses it."""
    layers: Layers = {}
    for leaf in sorted((leaf for leaf in leaves if leaf.name), key=lambda leaf: leaf.order):
        layers.setdefault(_owner(leaf), []).append(leaf)
    for output in outputs:
        if _owner(output.leaf) in layers:
            layers.setdefault(_name_of(output), [output.leaf])
    return layers


def _owner(leaf: Leaf) -> str:
    name, module = leaf.name or "", leaf.module and leaf.module.name
    if not module:
        return name
    return module if name.startswith((f"{module}.", f"{module}[")) else name.rpartition(".")[0] or name


def _name_of(output: LayerOutput) -> str:
    """The user's own code may compute with the parameters of any module, and a library's with its own."""
    is_library = output.site.passes_through("Module._call_impl")
    return (is_library and output.module and output.module.name) or _owner(output.leaf)


def by_name(outputs: Iterable[LayerOutput]) -> dict[str, LayerOutput]:
    """Each layer's last call, as in `x @ weight + bias`, but no later use from outside, as in a penalty."""
    named: dict[str, LayerOutput] = {}
    for output in outputs:
        if named.setdefault(name := _name_of(output), output).module is output.module:
            named[name] = output
    return named


@lru_cache(maxsize=1024)
def line_of(site: Site) -> Place | None:
    """Without the library's frames, so that many layers share one."""
    return places.of_frame(site.frames[0]) if site.frames else None


def gradient(norms: Mapping[Leaf, float], leaves: list[Leaf], scale: float) -> Reading:
    found = [norms[leaf] for leaf in leaves if leaf in norms]
    return reading(math.hypot(*found) / scale, 6) if found else None


def update(ratios: Mapping[Leaf, float], leaves: list[Leaf]) -> Reading:
    """That of the layer's largest parameter: a bias that starts at zero would swamp it."""
    measured = [leaf for leaf in leaves if leaf in ratios]
    return reading(ratios[max(measured, key=lambda leaf: leaf.size)], 4) if measured else None


def scale(output: LayerOutput | None) -> Reading:
    return reading(output.scale, 3) if output else None


def dead_share(output: LayerOutput | None) -> Reading:
    """A unit that is NaN is neither dead nor alive."""
    if output is None or not output.units or not math.isfinite(output.scale or 0.0):
        return None
    return reading(output.flat / output.units, 3)


def reading(number: float | None, digits: int) -> Reading:
    if number is None:
        return None
    return rounded(number, digits) if math.isfinite(number) else "nonfinite"
