"""Watches gradients on their way through one backward pass."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from gradviz import operators
from gradviz.capture import measure, private
from gradviz.capture.finite import MAX_SAMPLES, MAX_TRAIL, Suspects, inherited_taint
from gradviz.capture.ledger import Ledger
from gradviz.capture.nodes import Node, Walk
from gradviz.capture.readings import Numbers
from gradviz.model.records import BadElements, Sample, Taint, Value

_SCRATCH = re.compile(r"result\d")


def _fits(operand: Tensor, gradient: Tensor) -> bool:
    """Whether an operand lines up with a gradient element by element."""
    sizes = zip(measure.shape_of(operand)[::-1], measure.shape_of(gradient)[::-1], strict=False)
    return operand.dim() <= gradient.dim() and all(own in (1, other) for own, other in sizes)


def _fill_in(row: Numbers, position: int, read: Numbers) -> None:
    row[position] = read[0]


@dataclass(slots=True)
class _Evidence:
    """What could only be seen while the node that sent a non-finite gradient still had its tensors."""

    bad: BadElements
    arrived_bad: bool
    samples: tuple[Sample, ...] = ()
    inner: Taint | None = None


class GradientWatch:
    """Hooks the nodes of one pass: all of them if `thorough`, else those that might make a NaN.

    `through_hooks` are the records of a gradient before and after each of the user's hooks, by node and
    table of hooks.
    """

    def __init__(self, ledger: Ledger, walk: Walk, suspects: Suspects, guard: Callable[..., Any]) -> None:
        self._ledger = ledger
        self._walk = walk
        self._suspects = suspects
        self._guard = guard
        self._computed: dict[Node, list[Value]] = {}
        self._handles: list[Any] = []
        self._evidence: dict[Node, _Evidence] = {}
        self._with_norms = False
        self.sent: dict[Node, Numbers] = {}
        self.through_hooks: dict[tuple[Node, int], list[Value]] = {}

    def attach(self, thorough: bool, with_norms: bool, exposed: set[int]) -> None:
        self._with_norms = with_norms
        walk = self._walk
        chosen: Iterable[Node] = walk.numbers if thorough else walk.wild
        if exposed and not thorough:
            chosen = {*chosen, *(node for node, number in walk.numbers.items() if number in exposed)}
        for node in chosen:
            self._handles.append(node.register_hook(partial(self._guard, self._after, node)))

    def look_inside(self, enter: Callable[[], None], leave: Callable[[], None]) -> None:
        """Turns recording on while Python code computes a derivative: custom Functions and checkpoints."""
        for node in self._walk.wild:
            if isinstance(node, private.CustomNode) and not type(node).__name__.startswith(
                "CompiledFunction"
            ):
                self._handles += [
                    node.register_prehook(lambda _: enter()),
                    node.register_hook(lambda *_: leave()),
                ]

    def keep(self, handle: Any) -> None:
        """Has `detach` remove this too."""
        self._handles.append(handle)

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _after(self, node: Node, sent: tuple[Tensor | None, ...], arrived: tuple[Tensor | None, ...]) -> None:
        row = self.sent[node] = [None if each is None else measure.tiny_norm(each) for each in sent]
        for position, gradient in enumerate(sent):
            if gradient is not None and row[position] is None:
                scalar = measure.lazy_norm(gradient) if self._with_norms else measure.lazy_total(gradient)
                if not measure.reads_at_once(gradient) and type(node).__name__ not in self._suspects.open:
                    self._ledger.readings.ask([scalar], partial(_fill_in, row, position))
                    if (known := self._ledger.known(gradient)) is not None:
                        self._computed.setdefault(node, []).append(known)
                elif (reading := measure.read(scalar)) is not None:
                    if self._with_norms:
                        (reading,) = measure.confirmed_norms([reading], [gradient])
                    if not measure.is_bad(reading) or self._examine(node, gradient, arrived):
                        row[position] = reading

    def _examine(self, node: Node, gradient: Tensor, arrived: tuple[Tensor | None, ...]) -> bool:
        if node in self._evidence:
            return True
        if (bad := measure.bad_elements(gradient)) is None:
            return False
        incoming = [each for each in arrived if each is not None]
        evidence = _Evidence(bad, any(measure.is_bad(norm) for norm in measure.norms(incoming)))
        self._evidence[node] = evidence
        if not evidence.arrived_bad:
            self._suspects.close(type(node).__name__)
            known = self._ledger.known(gradient)
            evidence.inner = known and known.taint
            saved = private.saved_tensors(node)
            # Numbered results are a kernel's scratch space, and mean nothing to the user.
            operands = [(s, t) for s, t in saved if isinstance(t, Tensor) and not _SCRATCH.fullmatch(s)]
            index = (
                bad.index if all(_fits(t, gradient) for _, t in operands if t.is_floating_point()) else None
            )
            operands = [*operands[:MAX_SAMPLES], *(("gradient", each) for each in incoming[:1])]
            evidence.samples = tuple(
                measure.sample(slot, self._ledger.known(tensor), tensor, index) for slot, tensor in operands
            )
        return True

    @property
    def saw_nonfinite(self) -> bool:
        if self.through_hooks and any(self._after_hooks().values()):
            return True
        return bool(self.sent) and any(measure.is_bad(each) for row in self.sent.values() for each in row)

    def trace(self, value_of: Callable[[Node], Value], start: Taint | None) -> dict[Node, Taint]:
        """The taint of the gradient that arrived at each node. Unhooked nodes are taken to pass it on."""
        arriving: dict[Node, Taint] = {}
        hooked = self._after_hooks()
        for node in self._walk.in_running_order():
            row, parent = self.sent.get(node), hooked.get(node, arriving.get(node))
            if row is None and parent is None:
                continue
            children = [child for child, _ in node.next_functions]
            if row is not None:
                children = [
                    child for child, reading in zip(children, row, strict=False) if measure.is_bad(reading)
                ]
            if children:
                taint = self._taint(node, value_of(node), parent or start)
                for child in children:
                    arriving.setdefault(child, taint)
        return {node: taint for node, taint in (arriving | hooked).items() if taint is not None}

    def _after_hooks(self) -> dict[Node, Taint | None]:
        """The taints that hooks handed on, and None where they healed one."""
        found: dict[Node, Taint | None] = {}
        for (node, _), values in self.through_hooks.items():
            if (taint := inherited_taint(values[-1])) is not None or values[0].taint is not None:
                found[node] = taint or found.get(node)
        return found

    def _taint(self, node: Node, value: Value, parent: Taint | None) -> Taint:
        evidence = self._evidence.get(node)
        if evidence is not None and not evidence.arrived_bad:
            parent = evidence.inner
        elif evidence is None and parent is None:
            parent = next((each.taint for each in self._computed.get(node, ()) if each.taint), None)
            if node in self._walk.wild:  # under a GradScaler the others overflow as a matter of course
                self._suspects.add(type(node).__name__)
        if parent is not None and (parent.reported or parent.depth >= MAX_TRAIL or parent.value is value):
            return parent
        taint = Taint(value, "backward", self._ledger.step, parent, node=type(node).__name__, has_nan=True)
        if evidence is not None:
            taint.bad, taint.samples, taint.has_nan = evidence.bad, evidence.samples, evidence.bad.nan > 0
            taint.exact = parent is not None or not evidence.arrived_bad
        if parent is None and value.op is not operators.OUTSIDE:
            # Zero times NaN is NaN, so an operand that was masked out later still spoils the derivative.
            taint.parent = next(filter(None, map(inherited_taint, value.inputs)), None)
        taint.depth = 0 if taint.parent is None else taint.parent.depth + 1
        return taint
