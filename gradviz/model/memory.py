"""What one step holds on each device, as the Memory view draws it."""

from msgspec import Struct

from gradviz.model.places import Place


class MemoryRow(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Bytes by use, with those of its children, which are the rows of greater `depth` that follow it.

    A row that stands for several alike has their sum, and their number as `repeats`. `saved` is what waits
    for backward, and `other` is buffers, data and results. `place` indexes `Memory.places`.
    A single layer has its class as its `kind`.
    """

    name: str = ""
    kind: str = ""
    depth: int = 0
    repeats: int = 1
    place: int | None = None
    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    saved: int = 0
    other: int = 0


class DeviceMemory(Struct, frozen=True, kw_only=True):
    """The `total`, split in two ways: by module or variable, and by line and operation."""

    device: str
    total: MemoryRow
    modules: tuple[MemoryRow, ...] = ()
    lines: tuple[MemoryRow, ...] = ()


class Memory(Struct, frozen=True, kw_only=True):
    """Each storage counts once. If torch `ran_out`, it is that moment, and that device comes first.

    It `is_partial` if the graphs were too large to be walked to their ends.
    """

    step: int
    devices: tuple[DeviceMemory, ...]
    places: tuple[Place, ...] = ()
    ran_out: bool = False
    is_partial: bool = False
