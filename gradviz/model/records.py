"""What capture notes about the running program. Records never hold a tensor or a graph node."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Final, NamedTuple, final

from msgspec import Struct
from msgspec.structs import force_setattr

from gradviz.model.findings import Phase
from gradviz.model.operators import Operator

NO_NODE = sys.maxsize
"""The node number of a value that has no backward node; it sorts after every real one."""
FINITE = 1.0
"""Stands for the total of a tensor that is known to be finite, and was not added up."""


@final
@dataclass(frozen=True, slots=True, eq=False)
class Document:
    """A file or cell as it read when it ran. A line of `code` plus `line_offset` is a line of `text`.

    A file that a `%%writefile` cell made has that cell and its text. One that `is_outdated` has changed
    since it was loaded, and has no text unless the old one is known. For code that has only `moved`, as under
    `%autoreload`, it has each instruction's offset and its position in the text.
    """

    file: str | None
    cell: int | None
    cell_id: str | None
    text: str
    code: str
    line_offset: int = 0
    is_outdated: bool = False
    moved: dict[int, tuple[CodeType, list[tuple[int, Any]]]] = field(default_factory=dict)

    @property
    def has_source(self) -> bool:
        """False for generated code."""
        return bool(self.code) or self.is_outdated

    @property
    def shown_file(self) -> str | None:
        """None if the text to show and edit is a cell's."""
        return self.file if self.cell is None and self.cell_id is None else None


class Frame(NamedTuple):
    """An instruction in a function. Library frames have no document."""

    code: CodeType
    offset: int
    document: Document | None


@final
@dataclass(frozen=True, slots=True, eq=False)
class Site:
    """A call stack, made once however often it recurs. Both tuples are innermost first.

    `library` holds the frames beneath the innermost user frame. Inside the forward of a custom
    Function, `function_call` is the site that applied it. `order` counts sites as they first run.
    `wrappers` are the qualified names of all the library functions on the stack, however far out.
    """

    frames: tuple[Frame, ...] = ()
    library: tuple[Frame, ...] = ()
    function_call: Site | None = None
    order: int = 0
    wrappers: frozenset[str] = frozenset()

    def is_like(self, other: Site) -> bool:
        """Whether the user's part of two stacks is the same, as when an optimizer calls a closure twice."""
        return self.frames == other.frames

    @property
    def is_in_constructor(self) -> bool:
        return any(frame.code.co_name == "__init__" for frame in self.library + self.frames)

    def passes_through(self, function: str) -> bool:
        """Whether a library function with this qualified name is on the stack."""
        return function in [frame.code.co_qualname for frame in self.library]


@final
@dataclass(slots=True, eq=False)
class ModuleRecord:
    """An `nn.Module`. Its name is found late, by searching the user's variables."""

    kind: str
    name: str | None = None
    training: bool = True


@final
@dataclass(slots=True, eq=False)
class OptimizerRecord:
    """An optimizer, and the documents in which its construction may be found.

    It `is_sound` if, when last sampled, it was of a kind that mild gradients cannot make overflow.
    `all_moved` is whether that step changed every parameter that had a gradient.
    `unread_step` is the place and number of its last step, if the parameters were not read after it.
    It `began_afresh` if its first step found no moments and left some.
    `is_torchs` and `needs_closure` describe the object that has the `name`, which may be a wrapper.
    """

    kind: str
    name: str | None = None
    steps: int = 0
    settings: dict[str, float | bool] = field(default_factory=dict)
    documents: tuple[Document, ...] = ()
    is_sound: bool = False
    all_moved: bool = False
    unread_step: tuple[Site, int] | None = None
    made_at: Site | None = None
    began_afresh: bool = False
    is_torchs: bool = True
    needs_closure: bool = False


@final
@dataclass(slots=True, eq=False)
class Leaf:
    """A tensor that collects gradients.

    `unregistered` is the attribute that hides it from its model's `parameters()`, if one does. It
    `fits_container` if one of torch's lists or dicts would take all that this attribute holds.
    `site` is where it was made or first seen. `gradient_read` means by the user's own code.
    `rewritten` is set once something other than its own gradient has written to it;
    `written_in` is the last step in which anything but an update did. `frozen_at` is where it
    last stopped requiring grad. It `is_replicated` if DistributedDataParallel wraps it.
    `marked_frozen` names a module around it that has an attribute `requires_grad` of False.
    """

    is_parameter: bool
    size: int
    order: int
    name: str | None = None
    module: ModuleRecord | None = None
    optimizer: OptimizerRecord | None = None
    unregistered: str | None = None
    fits_container: bool = False
    first_use: tuple[Operator, int] | None = None
    site: Site | None = None
    rewritten: bool = False
    written_in: int = -1
    gradient_read: bool = False
    is_buffer: bool = False
    frozen_at: Site | None = None
    is_replicated: bool = False
    marked_frozen: str | None = None
    alive: Callable[[], object] = lambda: None


MIXED, FIXED = "mixed", "fixed"


class Holding(NamedTuple):
    """A variable that holds a tensor, in the function with this `code` or else among the globals.

    `nesting` names the types of the collections between the two, outermost first. It ends in `MIXED`
    if tensors share the innermost with other things, and in `FIXED` if no simple assignment can replace it.
    """

    name: str
    nesting: tuple[str, ...]
    code: CodeType | None


@final
class Value(Struct, eq=False):
    """One state of one tensor, and the call that gave it that state.

    The call made the backward nodes numbered [first_node, last_node).
    `index` is the position among the call's outputs; for a tensor from outside the trace, `site` is
    its first use and `index` its position among the arguments there. `total` is the sum of its
    elements, where that was checked; between sampled passes it may be just `FINITE`. `evaluated`
    means by a module in eval mode. `ref` is a weak reference, for capture alone to follow.
    `variables` are the expressions that were seen to reach the live tensor, if anyone looked.

    `inputs` exist before the record does and can only be dropped, so no record is its own ancestor.
    """

    op: Operator
    site: Site
    module: ModuleRecord | None
    step: int
    serial: int
    inputs: Final[tuple[Value, ...]]
    shape: tuple[int, ...]
    dtype: object
    requires_grad: bool
    ref: Callable[[], object]
    first_node: int = NO_NODE
    last_node: int = NO_NODE
    index: int = 0
    device: str = "cpu"
    total: float | None = None
    taint: Taint | None = None
    leaf: Leaf | None = None
    names: tuple[str, ...] = ()
    holdings: tuple[Holding, ...] = ()
    variables: tuple[str, ...] = ()
    evaluated: bool = False
    no_grad: bool = False
    unversioned: bool = False
    address: int = 0

    def cut_loose(self) -> None:
        force_setattr(self, "inputs", ())

    def __repr__(self) -> str:  # the default would print the whole ancestry
        return f"<Value {self.serial}: {self.op.name}{list(self.shape)}>"


class Sample(NamedTuple):
    """An operand of the call that made a bad element: its value there, if it has one, and its range."""

    label: str
    source: Value | None
    at: float | None
    low: float | None
    high: float | None
    shape: tuple[int, ...]


@final
@dataclass(slots=True, eq=False)
class BadElements:
    """How much of a tensor is not finite. `rows` lists, per axis, the indices that are affected."""

    nan: int
    inf: int
    size: int
    index: tuple[int, ...]
    first: float
    rows: tuple[tuple[int, ...], ...]
    dtype: str


@final
@dataclass(slots=True, eq=False)
class Sighting:
    """What a light trace has established of non-finite values that were born while it rested.

    If the graph was the same as that of `like_step`, the `suspects` are its calls that may have made
    them, or first used them. The birth `is_among_them` if all else was ruled out. `node` is where they were
    first seen. `leaves` are the parameters that hold them, if they are `in_parameter`; those whose gradients
    do, nearest the loss first; or else the last one used before the node. `variables` hold such data.
    If the loss was finite, `users` are the calls through which that data could have spoiled the gradients.
    """

    like_step: int | None = None
    suspects: tuple[Value, ...] = ()
    is_among_them: bool = False
    node: str | None = None
    had_finite_operands: bool = False
    divides_by_zero: bool = False
    in_parameter: bool = False
    leaves: tuple[Leaf, ...] = ()
    variables: tuple[str, ...] = ()
    users: tuple[Value, ...] = ()


@final
@dataclass(slots=True, eq=False)
class Taint:
    """Non-finite elements in one tensor, linked back to where they came from.

    `value` is the forward call; in the backward phase its derivative is meant, and `node` names the
    backward node. With no `parent` they were born here: `written_out` if the user spelled the
    constant, `exact` unless unchecked nodes lie before, and by `inner` inside a composite call.
    `healed_by` is a call that got rid of them, and `masked_by` one that left this result unused.
    `is_second` means that the node is part of the call's first derivative, and so gave its second.
    Where `bad` is of a batch that was taken from `value`, `first_in_data` is an index in `value` itself.
    With a `sighting`, the call was not recorded, and `value` is at best its like in an earlier step.
    `is_negative` means that all of them are -Inf, which can be known though `bad` is not.
    """

    value: Value
    phase: Phase
    step: int
    parent: Taint | None = None
    bad: BadElements | None = None
    has_nan: bool = False
    samples: tuple[Sample, ...] = ()
    written_out: bool = False
    exact: bool = True
    inner: str | None = None
    node: str | None = None
    first_use: Value | None = None
    healed_by: Value | None = None
    masked_by: Value | None = None
    depth: int = 0
    reported: bool = False
    is_second: bool = False
    first_in_data: tuple[int, ...] | None = None
    sighting: Sighting | None = None
    is_negative: bool = False

    def trail(self) -> list[Taint]:
        """The stops from the birth to this one."""
        stops = [self]
        while (parent := stops[-1].parent) is not None:
            stops.append(parent)
        return stops[::-1]


class Window(NamedTuple):
    """The part of a storage that a tensor covers, in elements."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@final
class Write(Struct, eq=False):
    """An in-place write to a storage, begun when autograd's next node number was `clock`.

    `target` is the tensor as it was before. `unversioned` writes leave no mark that backward checks.
    """

    op: Operator
    site: Site
    step: int
    clock: int
    version: int | None
    target: Value
    result: Value | None = None
    optimizer: OptimizerRecord | None = None
    unversioned: bool = False
    window: Window | None = None
