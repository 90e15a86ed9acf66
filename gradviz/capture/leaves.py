"""Follows each leaf's gradient from the backward pass that makes it to the update that uses it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor

from gradviz import operators
from gradviz.capture import measure, private
from gradviz.capture.ledger import Ledger, address_of
from gradviz.capture.readings import Numbers
from gradviz.model.facts import GradientDropped, LeafUpdate, Update
from gradviz.model.records import Leaf, OptimizerRecord, Site, Value

MAX_UPDATE_CALLS = 32


@dataclass(slots=True)
class _Gradient:
    """`fresh` holds something that no update has used; `used_in` is the step that used the rest."""

    fresh: bool = False
    by_hand: bool = False
    used_in: int | None = None
    used_at: Site | None = None
    version: int | None = None
    lost_at: Site | None = None


@dataclass(slots=True)
class _Cycle:
    """Leaves whose gradients are made, used and cleared all together, step after step.

    While that lasts, this one record stands for all their `_Gradient`s, which are out of date.
    """

    leaves: set[Leaf]
    optimizer: OptimizerRecord
    used_in: int
    used_at: Site
    stage: Literal["fresh", "used", "cleared"] = "used"


class LeafWatch:
    """`spent_by` gives the optimizer that stepped last, as long as no gradient has been made since."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._gradients: dict[Leaf, _Gradient] = {}
        self._by_storage: dict[int, Leaf] = {}
        self._by_gradient_address: dict[int, Leaf] = {}
        self._unindexed: set[Leaf] = set()
        self._cycle: _Cycle | None = None
        self.spent_by: Callable[[], object] | None = None

    def before_backward(self, leaves: dict[Leaf, Tensor]) -> None:
        """Looks whether gradients that were used have been cleared, by whatever means."""
        if (cycle := self._cycle) and cycle.stage == "cleared" and cycle.leaves == leaves.keys():
            return
        self._break_cycle()
        doubtful, gradients = [], []
        for leaf, tensor in leaves.items():
            state = self._gradients.get(leaf)
            if state is not None and state.used_in is not None:
                if tensor.grad is None:
                    state.used_in = None
                else:
                    doubtful.append(state)
                    gradients.append(tensor.grad)
        if doubtful:
            self._ledger.readings.ask(measure.lazy_norms(gradients), partial(_note_cleared, doubtful))

    def after_backward(self, reached: Mapping[Leaf, Tensor]) -> None:
        self._unindexed.update(reached)
        self.spent_by = None
        if (cycle := self._cycle) and cycle.stage == "cleared" and cycle.leaves == reached.keys():
            cycle.stage = "fresh"
            return
        self._break_cycle()
        if len(self._gradients) > 2 * len(self._ledger.leaves) + 64:
            self._forget_the_dead()
        for leaf in reached:
            state = self._gradients.get(leaf) or self._gradients.setdefault(leaf, _Gradient())
            state.fresh, state.lost_at = True, None

    def before_hook(self, tensor: Tensor) -> None:
        """A hook may update its leaf and clear the gradient, all before the pass ends."""
        self._unindexed.add(self._ledger.leaf_of(tensor))

    def before_write(self) -> None:
        """A write may refill a gradient that has been used, which only its version would show."""
        if self._cycle and self._cycle.stage == "used":
            self._break_cycle()

    def after_unseen_clearing(self) -> None:
        """Looks which gradients are gone, before code that is not traced can make new ones."""
        if (cycle := self._cycle) and cycle.stage != "fresh" and _have_no_gradients(cycle.leaves):
            cycle.stage = "cleared"
            return
        self._break_cycle()
        for leaf, state in self._gradients.items():
            if state.used_in is not None and _have_no_gradients([leaf]):
                state.used_in = None

    def _break_cycle(self) -> None:
        cycle, self._cycle = self._cycle, None
        if cycle is None:
            return
        for leaf in cycle.leaves:
            if isinstance(tensor := leaf.alive(), Tensor):
                state = self._gradients[leaf] = _Gradient(fresh=cycle.stage == "fresh", used_at=cycle.used_at)
                if cycle.stage == "used" and tensor.grad is not None:
                    state.used_in, state.version = cycle.used_in, private.version(tensor.grad)

    def _forget_the_dead(self) -> None:
        self._gradients = {leaf: state for leaf, state in self._gradients.items() if leaf.alive() is not None}
        self._by_storage = {key: leaf for key, leaf in self._by_storage.items() if leaf.alive() is not None}
        self._unindexed &= self._gradients.keys()

    def _index(self) -> None:
        """Files the leaves under their memory. Only code that writes to them by hand pays for this."""
        if self._unindexed:
            self._by_gradient_address.clear()
        while self._unindexed:
            leaf = self._unindexed.pop()
            if isinstance(tensor := leaf.alive(), Tensor):
                self._by_storage[private.storage_id(tensor)] = leaf
                if tensor.is_leaf and tensor.grad is not None:
                    self._by_gradient_address[address_of(tensor.grad)] = leaf

    def is_reworked(self, tensor: Tensor, gradient: Tensor) -> bool:
        """Whether a gradient that is about to be assigned was computed from the present one."""
        value = self._ledger.known(gradient)
        return value is not None and tensor.is_leaf and _comes_from(value, tensor.grad)

    def gradient_set(self, tensor: Tensor, cleared: bool, is_reworked: bool) -> None:
        leaf = self._ledger.leaves.get(id(tensor))
        if leaf is not None and leaf.alive() is tensor:
            self._replace(leaf, cleared, is_reworked)

    def gradient_zeroed(self, gradient: Tensor) -> None:
        self._index()
        address = address_of(gradient)
        leaf = self._by_gradient_address.get(address)
        tensor = leaf and leaf.alive()
        if (
            leaf
            and isinstance(tensor, Tensor)
            and tensor.grad is not None
            and address_of(tensor.grad) == address
            and gradient.numel() == tensor.numel()
        ):
            self._replace(leaf, cleared=True)

    def _replace(self, leaf: Leaf, cleared: bool, is_reworked: bool = False) -> None:
        self._break_cycle()
        state = self._gradients.get(leaf)
        if state is None:
            if cleared:
                return
            state = self._gradients[leaf] = _Gradient()
        state.by_hand = not cleared
        if not cleared:
            self.spent_by = None
        if cleared and state.fresh:
            state.lost_at = self._ledger.sites.current()[0]
            self._ledger.report(GradientDropped(leaf, state.lost_at))
        # Clipping what backward has added to does not take out the part that was used before.
        keeps_old = is_reworked and (state.fresh or self._ledger.backward_depth > 0)
        state.fresh, state.used_in = not cleared, state.used_in if keeps_old else None

    def use(self, leaf: Leaf, tensor: Tensor, site: Site) -> LeafUpdate:
        """Notes that an update is about to use the leaf's gradient."""
        self._break_cycle()
        state, gradient = self._gradients.get(leaf), tensor.grad
        if state is None:
            return LeafUpdate(leaf, gradient is not None, None, None)
        reused, version = state.used_in, None if gradient is None else private.version(gradient)
        if gradient is None:
            reused = None
        elif reused is not None and not state.fresh:
            refilled = version != state.version  # by hand, as in `p.grad.copy_(g)`
            reused = reused if not refilled and measure.norms([gradient])[0] else None
        update = LeafUpdate(leaf, gradient is not None, reused, state.lost_at, state.by_hand)
        state.used_in = None if gradient is None else self._ledger.step
        state.fresh, state.used_at, state.version, state.lost_at = False, site, version, None
        return update

    def use_again(self, optimizer: OptimizerRecord, site: Site) -> set[Leaf] | None:
        """The leaves of the cycle, if this update carries it on."""
        cycle = self._cycle
        if cycle is None or cycle.stage != "fresh" or cycle.optimizer is not optimizer:
            return None
        cycle.stage, cycle.used_in, cycle.used_at = "used", self._ledger.step, site
        return cycle.leaves

    def use_if_fresh(
        self, members: Mapping[Leaf, Tensor], optimizer: OptimizerRecord, site: Site
    ) -> set[Leaf]:
        """Starts a cycle of the members that have gradients, if all of those come straight from backward."""
        self._break_cycle()
        used = set()
        for leaf, tensor in members.items():
            state, gradient = self._gradients.get(leaf), tensor.grad
            if state is None and gradient is None:  # frozen
                continue
            if (
                state is None
                or gradient is None
                or not state.fresh
                or state.by_hand
                or state.used_in is not None
            ):
                return set()
            used.add(leaf)
        self._cycle = _Cycle(used, optimizer, self._ledger.step, site)
        return used

    def owner_of(self, tensor: Tensor) -> Leaf | None:
        """The leaf whose memory this tensor writes to."""
        self._index()
        storage = private.storage_id(tensor)
        leaf = self._by_storage.get(storage) or self._ledger.leaves.get(id(tensor))
        owner = leaf and leaf.alive()
        return leaf if isinstance(owner, Tensor) and private.storage_id(owner) == storage else None

    def written(self, leaf: Leaf, result: Value) -> None:
        """Tells a hand-written update, which is computed from the leaf's gradient, from other writes."""
        self._break_cycle()
        tensor, state = leaf.alive(), self._gradients.get(leaf)
        if not isinstance(tensor, Tensor):
            return
        if state is None or leaf.optimizer is not None or not _comes_from(result, tensor.grad):
            # Initialisation is no sign that a leaf is kept up to date by other means.
            builds = any(
                frame.code.co_name == "__init__" for frame in result.site.library + result.site.frames
            )
            leaf.written_in = self._ledger.step
            leaf.rewritten |= self._ledger.boundary > self._ledger.start_clock and not builds
            return
        repeats = state.used_at is result.site and state.fresh
        update = self.use(leaf, tensor, result.site)
        update.changed, update.reused_from = True, update.reused_from if repeats else None
        self._ledger.report(Update(result.site, max(self._ledger.step - 1, 0), None, [update]))


def _have_no_gradients(leaves: Iterable[Leaf]) -> bool:
    return all(getattr(leaf.alive(), "grad", None) is None for leaf in leaves)


def _note_cleared(states: list[_Gradient], norms: Numbers) -> None:
    for state, norm in zip(states, norms, strict=True):
        if not norm:
            state.used_in = None


def _comes_from(result: Value, gradient: Tensor | None) -> bool:
    pending = list(result.inputs)
    for value in pending:
        if gradient is not None and value.ref() is gradient:
            return True
        if len(pending) < MAX_UPDATE_CALLS and value.op is not operators.AUTOGRAD_GRAD and value.leaf is None:
            pending += value.inputs[::-1]
    return False
