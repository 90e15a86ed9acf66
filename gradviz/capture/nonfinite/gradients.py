"""Watches gradients on their way through one backward pass."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, float32

from gradviz import operators
from gradviz.capture.compat import api, saved
from gradviz.capture.measure import elements, layout, numbers, peek
from gradviz.capture.measure.numbers import Numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.nonfinite.taints import MAX_SAMPLES, MAX_TRAIL, Taints, inherited_taint
from gradviz.capture.record import Node, Values, Walk
from gradviz.model.records import BadElements, Sample, Taint, Value

_SCRATCH = re.compile(r"result\d")


def _fits(operand: Tensor, gradient: Tensor) -> bool:
    """Whether an operand lines up with a gradient element by element."""
    sizes = zip(layout.shape_of(operand)[::-1], layout.shape_of(gradient)[::-1], strict=False)
    return operand.dim() <= gradient.dim() and all(own in (1, other) for own, other in sizes)


def _tiny_norm(gradient: Tensor | None) -> float | None:
    """The norm of a tiny gradient that backward has just made, if it is finite. It needs no torch call."""
    if type(gradient) is Tensor and gradient.dtype is float32 and numbers.reads_at_once(gradient):
        listed = peek.elements(gradient)
        if listed and math.isfinite(norm := math.hypot(*listed)):
            return norm
    return None


@dataclass(slots=True)
class _Evidence:
    """What could only be seen while the node that sent a non-finite gradient still had its tensors."""

    bad: BadElements
    arrived_bad: bool
    samples: tuple[Sample, ...] = ()
    inner: Taint | None = None


@dataclass(eq=False)
class GradientWatch:
    """`sent` has a reading of what each watched node of one pass sent to each child.

    It also keeps the records of a gradient before and after each of the user's hooks.
    """

    _step: int
    _walk: Walk
    _values: Values
    _readings: Readings
    _taints: Taints

    def __post_init__(self) -> None:
        self._may_peek = False
        self._computed: dict[Node, list[Value]] = {}
        self._evidence: dict[Node, _Evidence] = {}
        self._with_norms = False
        self._inner: Taint | None = None
        self._unread: set[Node] = set()
        self._extremes: dict[Node, list[float]] = {}
        self.sent: dict[Node, Numbers] = {}
        self._arrived: dict[Node, Numbers] | None = None
        self._through_hooks: dict[tuple[Node, int], list[Value]] = {}

    def choose(self, is_thorough: bool, with_norms: bool, may_peek: bool) -> Iterable[Node]:
        """The nodes after which `after_node` is to be called."""
        self._with_norms, self._may_peek = with_norms, may_peek
        walk, exposed = self._walk, self._taints.exposed
        if is_thorough or not exposed:
            return walk.times if is_thorough else walk.risky
        return {*walk.risky, *(node for node, time in walk.times.items() if time in exposed)}

    def read_arrivals(self) -> None:
        """On a device, also read what each watched node is given."""
        self._arrived = {} if self._arrived is None else self._arrived

    def was_given_finite(self, node: Node) -> bool:
        read = (self._arrived or {}).get(node)
        return read is not None and None not in read and not any(map(numbers.is_bad, read))

    def note_inner(self, taint: Taint) -> None:
        """It was born in a pass inside this one. Such a pass can run nodes of this one, and feed them too."""
        self._inner = self._inner or taint

    def note_at_hook(self, node: Node, table: int, value: Value) -> list[Value]:
        values = self._through_hooks.setdefault((node, table), [])
        values.append(value)
        return values

    def after_node(
        self, node: Node, sent: tuple[Tensor | None, ...], arrived: tuple[Tensor | None, ...]
    ) -> None:
        row = self.sent[node] = [_tiny_norm(each) if self._may_peek else None for each in sent]
        if self._arrived is not None:
            late = [each for each in arrived if each is not None and not numbers.reads_at_once(each)]
            if late:
                self._readings.ask([*map(numbers.lazy_peak, late)], partial(self._arrived.__setitem__, node))
        for position, gradient in enumerate(sent):
            if gradient is not None and row[position] is None:
                if (
                    not numbers.reads_at_once(gradient)
                    and type(node).__name__ not in self._taints.suspects.open
                ):
                    norm = numbers.lazy_norm(gradient) if self._with_norms else None
                    scalars = [norm, *numbers.lazy_ends(gradient)]
                    self._readings.ask(scalars, partial(self._fill_in, node, position))
                    if scalars[-1] is None:  # as while a collective call is under way
                        self.read_arrivals()
                    if (known := self._values.known(gradient)) is not None:
                        self._computed.setdefault(node, []).append(known)
                elif (reading := self._read(gradient)) is not None:
                    if self._with_norms:
                        (reading,) = numbers.confirmed_norms([reading], [gradient])
                    if not numbers.is_bad(reading) or self._examine(node, gradient, arrived):
                        row[position] = reading

    def _read(self, gradient: Tensor) -> float | None:
        return numbers.read((numbers.lazy_norm if self._with_norms else numbers.lazy_total)(gradient))

    def _fill_in(self, node: Node, position: int, read: Numbers) -> None:
        """The ends have the last word, since squares underflow and overflow long before the elements do."""
        norm, extreme = read[0], numbers.extreme(*read[1:])
        if extreme is None and not norm:
            self._unread.add(node)
        is_sound = extreme is None or (math.isfinite(extreme) and norm is not None and 0 < norm < math.inf)
        self.sent[node][position] = norm if is_sound else abs(extreme or 0.0)
        if extreme is not None and not math.isfinite(extreme):
            self._extremes.setdefault(node, []).append(extreme)

    def _examine(self, node: Node, gradient: Tensor, arrived: tuple[Tensor | None, ...]) -> bool:
        if node in self._evidence:
            return True
        if (bad := elements.bad_elements(gradient)) is None:
            return False
        incoming = [each for each in arrived if each is not None]
        evidence = _Evidence(bad, any(numbers.is_bad(norm) for norm in numbers.norms(incoming)))
        self._evidence[node] = evidence
        if not evidence.arrived_bad:
            self._taints.suspects.close(type(node).__name__)
            known = self._values.known(gradient)
            evidence.inner = known and known.taint
            kept = saved.saved_tensors(node)
            # Numbered results are a kernel's scratch space, and mean nothing to the user.
            operands = [(s, t) for s, t in kept if isinstance(t, Tensor) and not _SCRATCH.fullmatch(s)]
            index = (
                bad.index if all(_fits(t, gradient) for _, t in operands if t.is_floating_point()) else None
            )
            operands = [*operands[:MAX_SAMPLES], *(("gradient", each) for each in incoming[:1])]
            evidence.samples = tuple(
                elements.sample(slot, self._values.known(tensor), tensor, index) for slot, tensor in operands
            )
        return True

    @property
    def saw_nonfinite(self) -> bool:
        if self._through_hooks and any(self._after_hooks().values()):
            return True
        return bool(self.sent) and any(numbers.is_bad(each) for row in self.sent.values() for each in row)

    def trace(
        self,
        value_of: Callable[[Node], Value],
        differentiated: Callable[[int], Value | None],
        start: Taint | None,
    ) -> dict[Node, Taint]:
        """The taint of the gradient that arrived at each node. Unhooked nodes are taken to pass it on.

        For the time of a node that is itself part of a derivative, `differentiated` gives the forward call.
        """
        arriving: dict[Node, Taint] = {}
        hooked = self._after_hooks()
        for node in self._walk.in_running_order():
            row = None if node in self._unread else self.sent.get(node)
            parent = hooked.get(node, arriving.get(node))
            if row is None and parent is None:
                continue
            children = [child for child, _ in node.next_functions]
            if row is not None:
                children = [
                    child for child, reading in zip(children, row, strict=False) if numbers.is_bad(reading)
                ]
            if children:
                taint = self._taint(node, value_of(node), parent or start)
                is_birth = taint.parent is None and taint is not (parent or start)
                if is_birth and (forward := differentiated(self._walk.times[node])):
                    taint.value, taint.is_second = forward, True
                for child in children:
                    arriving.setdefault(child, taint)
        return {node: taint for node, taint in (arriving | hooked).items() if taint is not None}

    def _after_hooks(self) -> dict[Node, Taint | None]:
        """The taints that hooks handed on, and None where they healed one."""
        found: dict[Node, Taint | None] = {}
        for (node, _), values in self._through_hooks.items():
            if (taint := inherited_taint(values[-1])) is not None or values[0].taint is not None:
                found[node] = taint or found.get(node)
        return found

    def _taint(self, node: Node, value: Value, parent: Taint | None) -> Taint:
        evidence = self._evidence.get(node)
        if evidence is not None and not evidence.arrived_bad:
            parent = evidence.inner
        elif evidence is None and parent is None:
            parent = next((each.taint for each in self._computed.get(node, ()) if each.taint), None)
            if node in self._walk.risky:  # under a GradScaler the others overflow as a matter of course
                self._taints.suspects.add(type(node).__name__)
        if parent is None and isinstance(node, api.CustomNode):
            parent = self._inner
        if parent is not None and (parent.reported or parent.depth >= MAX_TRAIL or parent.value is value):
            return parent
        taint = Taint(value, "backward", self._step, parent, node=type(node).__name__)
        taint.has_nan = node not in self.sent or node in self._unread or numbers.has_nan(self.sent[node])
        taint.is_negative = set(self._extremes.get(node, ())) == {-math.inf}
        time = self._walk.times.get(node, 0)
        is_below_unread = any(self._walk.times.get(each, 0) > time for each in self._unread)
        taint.exact = parent is not None or not is_below_unread or self.was_given_finite(node)
        if evidence is not None:
            taint.bad, taint.samples, taint.has_nan = evidence.bad, evidence.samples, evidence.bad.nan > 0
            taint.exact = parent is not None or not evidence.arrived_bad
        if parent is None and value.op is not operators.OUTSIDE:
            # Zero times NaN is NaN, so an operand that was masked out later still spoils the derivative.
            taint.parent = next(filter(None, map(inherited_taint, value.inputs)), None)
        taint.depth = 0 if taint.parent is None else taint.parent.depth + 1
        return taint
