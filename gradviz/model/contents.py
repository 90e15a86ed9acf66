"""What a live variable holds. It keeps none of that alive."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Contents:
    """It `is_data` if using it leaves it as it is, like a tensor or a loader and unlike a model.

    `definitions` are the files and top-level names of its classes and functions. `parameters` are ids, as
    are those `stepped` by its optimizers. `graphs` are the paths to its tensors that have one.
    `memory` identifies the storage of its plain tensors and arrays. It `is_used_up` if use has moved it on
    for good, like an iterator, a scheduler or an optimizer whose rate has been changed.
    """

    is_data: bool = False
    definitions: set[tuple[str, str]] = field(default_factory=set)
    parameters: set[int] = field(default_factory=set)
    stepped: set[int] = field(default_factory=set)
    graphs: list[str] = field(default_factory=list)
    memory: set[int] = field(default_factory=set)
    is_nonfinite: bool = False
    is_used_up: bool = False
