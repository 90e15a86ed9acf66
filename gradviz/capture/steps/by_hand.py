"""Makes sense of what the program itself does to leaves and their gradients: updates, reads and clearing."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import Parameter

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.measure.layout import address_of
from gradviz.capture.names import Namer
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import CallLog, Values
from gradviz.capture.schedule import Schedule
from gradviz.capture.steps.gradients import Gradients
from gradviz.capture.steps.summaries import Summaries
from gradviz.model.facts import Update
from gradviz.model.operators import Trait
from gradviz.model.records import Leaf, Site, Value
from gradviz.model.training import Scaled

MAX_UPDATE_CALLS = 32


@dataclass(eq=False)
class ByHand:
    _clock: Clock
    _schedule: Schedule
    _outlet: Outlet
    _namer: Namer
    _values: Values
    _log: CallLog
    _gradients: Gradients
    _summaries: Summaries

    def __post_init__(self) -> None:
        self._unindexed: set[Leaf] = set()
        self._by_storage: dict[int, Leaf] = {}
        self._by_gradient_address: dict[int, Leaf] = {}
        self._sweep_at = 64
        self._scanned: tuple[list[Value], int] = [], 0
        self._computed_from: dict[int, bool] = {}

    def note_new_gradients(self, leaves: Iterable[Leaf]) -> None:
        if len(self._unindexed) + len(self._by_storage) > self._sweep_at:
            self._unindexed = {leaf for leaf in self._unindexed if leaf.alive() is not None}
            self._by_storage = {key: at for key, at in self._by_storage.items() if at.alive() is not None}
            self._sweep_at = 2 * (len(self._unindexed) + len(self._by_storage)) + 64
        self._unindexed.update(leaves)

    def owner_of(self, tensor: Tensor) -> Leaf | None:
        """The leaf whose memory this tensor writes to."""
        self._index()
        storage = api.storage_id(tensor)
        leaf = self._by_storage.get(storage) or self._values.leaves.known(tensor)
        owner = leaf and leaf.alive()
        return leaf if isinstance(owner, Tensor) and api.storage_id(owner) == storage else None

    def written(self, leaf: Leaf, result: Value) -> None:
        """Tells a hand-written update, which is computed from the leaf's gradient, from other writes."""
        clock, gradients, tensor, site = self._clock, self._gradients, leaf.alive(), result.site
        if clock.updating or not isinstance(tensor, Tensor):
            return
        if leaf.optimizer or not gradients.has_had_one(leaf) or not _comes_from(result, tensor.grad):
            # Initialisation is no sign that a leaf is kept up to date by other means.
            leaf.written_in = clock.step
            leaf.rewritten |= clock.last_pass > clock.start and not site.is_in_constructor
            return
        repeats = gradients.repeats_use(leaf, site)
        update = gradients.use(leaf, tensor, site)
        update.changed, update.reused_from = True, update.reused_from if repeats else None
        self._summaries.add_updated_by_hand(site, leaf)
        self._outlet.report(Update(site, max(clock.step - 1, 0), None, [update]))

    def note_arithmetic(self, result: Value) -> None:
        """Reports a write that computes a parameter from itself alone."""
        if not self._schedule.is_close or self._clock.updating or self._clock.last_pass <= self._clock.start:
            return
        if (parameter := _only_source(result)) is not None:
            leaf = self._values.leaves.leaf_of(parameter)
            if parameter.requires_grad == self._gradients.has_had_one(leaf):
                if leaf.name is None:
                    self._namer.survey_if_affordable()
                self._outlet.report(Scaled(result.site, self._clock.step, leaf, not parameter.requires_grad))

    def is_reworked(self, tensor: Tensor, gradient: Tensor) -> bool:
        """Whether a gradient that is about to be assigned was computed from the present one."""
        value = self._values.known(gradient)
        return value is not None and tensor.is_leaf and _comes_from(value, tensor.grad)

    def zeroed(self, gradient: Tensor, site: Site) -> None:
        self._index()
        address = address_of(gradient)
        leaf = self._by_gradient_address.get(address)
        tensor = leaf and leaf.alive()
        if leaf is None or not isinstance(tensor, Tensor) or tensor.grad is None:
            return
        if address_of(tensor.grad) == address and gradient.numel() == tensor.numel():
            was_read = self._gradients.is_fresh(leaf) and bool(self._use_of(address))
            self._gradients.cleared(leaf, site, was_read)

    def was_taken(self, gradient: Tensor) -> bool:
        """Whether any call since the last backward was given this gradient."""
        return self._use_of(address_of(gradient)) is not None

    def _use_of(self, address: int) -> bool | None:
        """True if a call of this round computed from that memory, and False if one only viewed it."""
        recent, (scanned, start) = self._log.recent, self._scanned
        if scanned is not recent:
            self._computed_from, start = {}, 0
        for value in recent[start:]:
            for source in () if _is_clipping(value.site) else value.inputs:
                if source.address and not value.op.has(Trait.ZEROES):
                    was_computed = self._computed_from.get(source.address, False)
                    self._computed_from[source.address] = was_computed or not value.op.view
        self._scanned = recent, len(recent)
        return self._computed_from.get(address)

    def _index(self) -> None:
        """Files the leaves under their memory. Only code that writes to them by hand pays for this."""
        if self._unindexed:
            self._by_gradient_address.clear()
        while self._unindexed:
            leaf = self._unindexed.pop()
            if isinstance(tensor := leaf.alive(), Tensor):
                self._by_storage[api.storage_id(tensor)] = leaf
                if tensor.is_leaf and tensor.grad is not None:
                    self._by_gradient_address[address_of(tensor.grad)] = leaf


def _is_clipping(site: Site) -> bool:
    """Clipping gradients in place puts them to no use."""
    return site.passes_through("clip_grad_norm_") or site.passes_through("clip_grad_value_")


def _only_source(result: Value) -> Parameter | None:
    """The parameter that was written, if nothing else went into the result."""
    pending, found = list(result.inputs), None
    for value in pending:
        tensor = value.ref()
        if isinstance(tensor, Parameter) and (found is None or found is tensor):
            found = tensor
        elif isinstance(tensor, Parameter) or not value.inputs or len(pending) > MAX_UPDATE_CALLS:
            return None
        else:
            pending += value.inputs
    written = result.ref()
    is_own = (
        found is not None and isinstance(written, Tensor) and api.storage_id(written) == api.storage_id(found)
    )
    return found if is_own else None


def _comes_from(result: Value, gradient: Tensor | None) -> bool:
    pending = list(result.inputs)
    for value in pending:
        if gradient is not None and value.ref() is gradient:
            return True
        if len(pending) < MAX_UPDATE_CALLS and value.op is not operators.AUTOGRAD_GRAD and value.leaf is None:
            pending += value.inputs[::-1]
    return False
