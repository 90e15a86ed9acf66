"""The entries of the running step, and which of them each live tensor has now."""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakSet, ref

from msgspec.structs import replace
from torch import Tensor
from torch.nn import Parameter

from gradviz.capture.compat import api
from gradviz.capture.fingerprints import prints
from gradviz.capture.fingerprints.prints import Pending
from gradviz.capture.measure.layout import dtype_name, shape_of
from gradviz.model.fingerprints import MAX_ENTRIES, MAX_RESULTS, UNKNOWN, Entry, Fingerprinted, Role
from gradviz.model.records import Value


class Known(NamedTuple):
    """A tensor that was computed from parameters, in a step without detail, has the entry UNKNOWN."""

    tensor: Callable[[], Tensor | None]
    version: int | None
    entry: int


class Lasting:
    """What outlives a step: the last print of each parameter, and the memory that holds no values yet."""

    def __init__(self) -> None:
        self.prints: dict[int, tuple[Callable[[], Tensor | None], int | None, Pending]] = {}
        self.unset: WeakSet[object] = WeakSet()

    def is_unset(self, tensor: Tensor) -> bool:
        return bool(self.unset and api.storage_id(tensor)) and tensor.untyped_storage() in self.unset


class Sheet:
    """`owners` maps the memory of a parameter, or of its gradient, to the role of a write there."""

    def __init__(self, step: int, is_detailed: bool, lasting: Lasting, previous: "Sheet | None") -> None:
        self.step, self.is_detailed = step, is_detailed
        self.entries: list[Entry] = []
        self.values: list[Value] = []
        self.prints: list[Pending] = []
        self.leaves: dict[int, tuple[Callable[[], Tensor | None], int]] = {}
        self.owners: dict[int, tuple[Role, int]] = {}
        self._lasting = lasting
        self._known: dict[int, Known] = {}
        self._writers: dict[int, int] = {}
        self._earlier = {} if previous is None else previous.lessons()

    def add(self, entry: Entry, value: Value, taken: Pending) -> int:
        self.is_detailed &= len(self.entries) < MAX_RESULTS
        if not self._has_room(entry.role):
            return UNKNOWN
        self.entries.append(entry)
        self.values.append(replace(value, inputs=(), taint=None))
        self.prints += taken, None
        return len(self.entries) - 1

    def add_tensor(
        self, tensor: Tensor, role: Role, value: Value, operands: tuple[int, ...], arguments: str = ""
    ) -> int:
        is_learned = role is not Role.RESULT or tensor.requires_grad or any(map(self.is_learned, operands))
        entry = Entry(role, operands, shape_of(tensor), dtype_name(tensor.dtype), arguments, is_learned)
        entry.has_graph = tensor.requires_grad
        index = self.add(entry, value, self._take(tensor, role))
        self.file(tensor, index)
        return index

    def file(self, tensor: Tensor, index: int) -> None:
        self._known[id(tensor)] = Known(ref(tensor), api.version(tensor), index)

    def known(self, tensor: Tensor) -> Known | None:
        known = self._known.get(id(tensor))
        return known if known and known.tensor() is tensor else None

    def is_learned(self, index: int) -> bool:
        return index == UNKNOWN or self.entries[index].is_learned

    def holds_learned(self, tensor: Tensor) -> bool:
        if known := self.known(tensor):
            return self.is_learned(known.entry)
        return tensor.requires_grad or isinstance(tensor, Parameter) or self._was(tensor) is True

    def read(self, tensor: Tensor, describe: Callable[[Tensor], Value]) -> int:
        """The entry of an operand, made now if it comes from outside or has changed through a view."""
        known = self.known(tensor)
        is_leaf = isinstance(tensor, Parameter) or (tensor.requires_grad and tensor.is_leaf)
        if is_leaf and (id(tensor) not in self.leaves or self.leaves[id(tensor)][0]() is not tensor):
            return self._read_leaf(tensor, known, describe(tensor))
        if known is None:
            return self._read_outside(tensor, Role.INPUT, (), describe(tensor))
        writer = self._writers.get(api.storage_id(tensor), UNKNOWN) if self._writers else UNKNOWN
        if known.entry == UNKNOWN or (known.version == api.version(tensor) and writer <= known.entry):
            return known.entry
        if writer > known.entry:
            return self.add_tensor(
                tensor, self.entries[writer].role, self.values[writer], (writer, known.entry)
            )
        role = Role.GRADIENT if self.entries[known.entry].role is Role.GRADIENT else Role.RESULT
        return self.add_tensor(tensor, role, describe(tensor), (known.entry, UNKNOWN))

    def note_write(self, tensor: Tensor, index: int) -> None:
        if storage := api.storage_id(tensor):
            self._writers[storage] = index

    def note_owner(self, tensor: Tensor, role: Role, leaf: int) -> None:
        if storage := api.storage_id(tensor):  # a sharded or sparse tensor shows none
            self.owners[storage] = role, leaf

    def keep_print(self, parameter: Tensor, index: int) -> None:
        """Saves reading it again in the next step."""
        if index != UNKNOWN:
            self._lasting.prints[id(parameter)] = (
                ref(parameter),
                api.version(parameter),
                self.prints[2 * index],
            )

    def fact(self) -> Fingerprinted:
        return Fingerprinted(
            self.step, self.is_detailed, self.entries, self.values, prints.read_all(self.prints)
        )

    def _read_leaf(self, tensor: Tensor, known: Known | None, value: Value) -> int:
        """Any other leaf counts as an input until something updates it."""
        if isinstance(tensor, Parameter):
            index = self._read_outside(tensor, Role.PARAMETER, (), value)
        else:
            index = self._read_outside(tensor, Role.INPUT, (known.entry,) if known else (), value)
        if index != UNKNOWN:
            self.leaves[id(tensor)] = ref(tensor), index
            self.note_owner(tensor, Role.UPDATE, id(tensor))
        return index

    def _read_outside(self, tensor: Tensor, role: Role, operands: tuple[int, ...], value: Value) -> int:
        held, version, taken = self._lasting.prints.get(id(tensor), (lambda: None, None, None))
        entry = Entry(role, operands, shape_of(tensor), dtype_name(tensor.dtype))
        entry.is_learned, entry.has_graph = self.holds_learned(tensor), tensor.requires_grad
        entry.is_carried = held() is tensor or self._was(tensor) is not None
        is_current = held() is tensor and version is not None and version == api.version(tensor)
        index = self.add(entry, value, taken if is_current else self._take(tensor, role))
        self.file(tensor, index)
        if role is Role.PARAMETER:
            self.keep_print(tensor, index)
        return index

    def _has_room(self, role: Role) -> bool:
        return len(self.entries) < (MAX_RESULTS if role in (Role.INPUT, Role.RESULT) else MAX_ENTRIES)

    def _take(self, tensor: Tensor, role: Role) -> Pending:
        return prints.take(tensor) if self._has_room(role) and not self._lasting.is_unset(tensor) else None

    def _was(self, tensor: Tensor) -> bool | None:
        """Whether it was learned in the step before, if that step had it."""
        held, is_learned = self._earlier.get(id(tensor), (lambda: None, None))
        return is_learned if held() is tensor else None

    def lessons(self) -> dict[int, tuple[Callable[[], Tensor | None], bool]]:
        known = self._known.items()
        return {
            key: (each.tensor, self.is_learned(each.entry))
            for key, each in known
            if each.tensor() is not None
        }
