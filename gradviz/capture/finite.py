"""Follows NaN and Inf through the forward pass, from the call that makes them to the one that heals them."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec import Struct
from torch import Tensor

from gradviz import operators
from gradviz.capture import composites, measure, private
from gradviz.capture.chains import grad_fn
from gradviz.capture.ledger import Ledger, tensor_of
from gradviz.capture.nodes import Walk
from gradviz.capture.readings import Numbers
from gradviz.model.findings import Phase
from gradviz.model.records import NO_NODE, BadElements, Sample, Site, Taint, Value

MAX_TRAIL = 200
MAX_MOVES = 10_000
MAX_SAMPLES = 4
MAX_WRITTEN = 4096


class Call(Struct):
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def constants(self) -> list[float]:
        given = (*self.args, *self.kwargs.values())
        return [item for item in given if isinstance(item, float | int) and not isinstance(item, bool)]

    def spells_nonfinite(self) -> bool:
        return any(
            isinstance(item, float) and not math.isfinite(item)
            for item in (*self.args, *self.kwargs.values())
        )


class Suspects:
    """Lines and kinds of node that made a NaN on an accelerator, where its operands were gone when it showed.

    Each is waited for as it runs, until it has done so once more.
    """

    def __init__(self) -> None:
        self.open: set[Site | str] = set()
        self._closed: set[Site | str] = set()

    def add(self, suspect: Site | str) -> None:
        if suspect not in self._closed:
            self.open.add(suspect)

    def close(self, suspect: Site | str) -> None:
        if suspect in self.open:
            self.open.remove(suspect)
            self._closed.add(suspect)


class ForwardCheck:
    """`unseen` is the latest taint inside a `torch.func` transform, from which tensors come unrecorded."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.suspects = Suspects()
        self._inner: dict[Site, str | None] = {}
        self.written: dict[int, Taint] = {}
        self.exposed_nodes: set[int] = set()
        self.last_use: tuple[int, Taint] | None = None
        self.unseen: Taint | None = None
        self.seen_any = False

    def check(self, value: Value, tensor: Tensor, call: Call) -> None:
        """Checks the result of a call that can make non-finite values, or that was given some."""
        if not measure.reads_at_once(tensor) and value.site not in self.suspects.open:
            link = partial(self._link, value, call.spells_nonfinite(), self._phase(value))
            self._ledger.readings.ask([measure.lazy_total(tensor)], link)
            return
        self._ledger.readings.settle()
        value.total = measure.total(tensor)
        if measure.is_bad(value.total):
            self.suspects.close(value.site)
            self.explain(value, tensor, call)

    def note_use(self, value: Value) -> None:
        """Notes that a call was given non-finite values: its derivative may bring them back."""
        for source in value.inputs:
            if (taint := source.taint) is not None:
                if value.taint is None and value.total is not None:
                    taint.healed_by = value
                if not is_mask(taint):
                    self.last_use = value.serial, taint
        if value.first_node != NO_NODE:
            self.exposed_nodes.update(range(value.first_node, value.last_node))

    def explain(self, value: Value, tensor: Tensor, call: Call) -> None:
        """Finds out whether the non-finite elements of a result were passed on or born."""
        parent = _worst(source.taint for source in value.inputs)
        has_nan = value.total != value.total
        if (
            parent is not None
            and (parent.reported or parent.depth >= MAX_TRAIL)
            and parent.has_nan >= has_nan
        ):
            self._mark(value, parent)
            return
        spelled = call.spells_nonfinite()
        masking = value.total == -math.inf and (spelled or (parent is not None and is_mask(parent)))
        bad = None
        if self._ledger.sampled or not masking:
            if (bad := measure.bad_elements(tensor)) is None:
                value.total = None  # only the sum overflowed
                return
            has_nan = bad.nan > 0
            # Running statistics have just been updated from the input, so they prove nothing.
            sources = [
                s
                for i, s in enumerate(value.inputs)
                if not (i and keeps_statistics(value)) or s.requires_grad
            ]
            parent = _worst(
                [
                    *(self.taint_of(source, value, tensor) for source in sources),
                    *(s.taint for s in value.inputs),
                ]
            )
        if spelled and not has_nan:
            parent = None if parent is None or is_mask(parent) else parent
        taint = self._new_taint(value, parent, has_nan, spelled, self._phase(value))
        taint.bad = bad
        turned = parent is not None and has_nan and not parent.has_nan
        if bad is not None and (turned or (parent is None and not spelled)):
            taint.samples = tuple(self._samples(value, tensor, call, bad))
            if value.site not in self._inner and not value.op.in_place:
                self._inner[value.site] = composites.first_bad_step(
                    call.func, call.args, call.kwargs, nan=has_nan
                )
            taint.inner = self._inner.get(value.site)
        self._mark(value, taint)

    def taint_of(self, source: Value, user: Value, result: Tensor | None = None) -> Taint | None:
        """Looks at an operand itself, since data from outside, and views and copies of it, go unchecked."""
        tensor = tensor_of(source)
        if tensor is None or tensor is result or tensor.dtype not in measure.INEXACT:
            return source.taint
        if not measure.is_bad(measure.total(tensor)):
            source.taint = None
        elif source.taint is None and (bad := measure.bad_elements(tensor)) is not None:
            origin = _unchecked_origin(source)
            if origin.taint is None and not _may_be_bad(origin):  # the copy was spoiled, and not its source
                origin = source
            source.taint = (
                origin.taint
                or self.written.get(private.storage_id(tensor))
                or self._unseen_cause(origin, tensor, bad)
                or Taint(origin, "input", self._ledger.step, None, bad, bad.nan > 0, first_use=user)
            )
        return source.taint

    def _unseen_cause(self, origin: Value, tensor: Tensor, bad: BadElements) -> Taint | None:
        """What may have spoiled a tensor that no recorded call did: a transform, compiled code or a step."""
        unseen, has_nan = self.unseen, bad.nan > 0
        is_later = unseen and origin.op is operators.OUTSIDE and origin.serial > unseen.value.serial
        if unseen and is_later and unseen.has_nan >= has_nan:
            return unseen
        if self._ledger.start_clock <= origin.first_node < NO_NODE and not origin.inputs:
            return self._taint_of_leaves(tensor)
        leaf = origin.leaf
        unread = leaf and leaf.optimizer and leaf.optimizer.unread_step
        if leaf and unread and leaf.written_in <= unread[1]:
            site, step = unread
            return Taint(self._ledger.step_record(origin, site, step), "update", step, None, bad, has_nan)
        return None

    def _taint_of_leaves(self, tensor: Tensor) -> Taint | None:
        """Compiled and scripted code hides its operands, but its graph still leads to the parameters."""
        values = map(self._ledger.known, Walk([grad_fn(tensor)]).leaves.values())
        return _worst(value and value.taint for value in values)

    def _link(self, value: Value, spelled: bool, phase: Phase, read: Numbers) -> None:
        """Links up what a sum shows that was left on a device."""
        value.total = total = read[0]
        parent = _worst(map(inherited_taint, value.inputs))
        if measure.is_bad(total):
            if parent is not None and (parent.reported or parent.depth >= MAX_TRAIL):
                self._mark(value, parent)
                return
            if parent is None and not spelled:
                # A copy or view may be gone by now, while the data that it came from is still there.
                sources = (
                    each if tensor_of(each) is not None else _unchecked_origin(each) for each in value.inputs
                )
                parent = _worst([self.taint_of(source, value, tensor_of(value)) for source in sources])
            self._mark(value, self._new_taint(value, parent, total != total, spelled, phase))
            if parent is None and not spelled:
                self.suspects.add(value.site)
        if parent is not None or value.taint is not None:
            self.note_use(value)

    def end_round(self) -> None:
        self.exposed_nodes.clear()
        self.unseen = None
        if len(self.written) > MAX_WRITTEN:
            self.written.clear()

    def _phase(self, value: Value) -> Phase:
        if value.requires_grad:
            return "forward"
        return "backward" if self._ledger.backward_depth else "update" if self._ledger.updating else "forward"

    def _new_taint(
        self, value: Value, parent: Taint | None, has_nan: bool, spelled: bool, phase: Phase
    ) -> Taint:
        taint = Taint(value, phase, value.step, parent, has_nan=has_nan)
        if parent is not None:
            taint.depth = parent.depth + 1
            taint.written_out = parent.written_out and parent.has_nan == has_nan
        elif spelled:
            taint.written_out = True
        elif value.op.family in operators.FROM_PYTHON:
            taint.phase = "input"
        return taint

    def _mark(self, value: Value, taint: Taint) -> None:
        value.taint = taint
        self.seen_any = True
        if value.first_node != NO_NODE:
            self.exposed_nodes.update(range(value.first_node, value.last_node))

    def _samples(self, value: Value, result: Tensor, call: Call, bad: BadElements) -> Iterator[Sample]:
        index = bad.index if value.op.family not in operators.MIXING else None
        for source in value.inputs[:MAX_SAMPLES]:
            tensor = tensor_of(source)
            if tensor is None or tensor is result:
                yield Sample("", source, None, None, None, source.shape)
            else:
                yield measure.sample("", source, tensor, index)
        if len(value.inputs) == 1 and value.op.family in operators.ARITHMETIC:
            for constant in call.constants()[:1]:
                yield Sample("constant", None, float(constant), None, None, ())


def keeps_statistics(value: Value) -> bool:
    return value.op.family in ("batch_norm", "instance_norm")


def is_mask(taint: Taint) -> bool:
    """Whether these are infinities that the user put there, and that have done nothing yet."""
    return taint.written_out and not taint.has_nan


def inherited_taint(value: Value) -> Taint | None:
    """On an accelerator, calls that only move values may have run before their operands' taints showed."""
    return value.taint or _unchecked_origin(value).taint


def _worst(taints: Any) -> Taint | None:
    """The taint that most likely does the damage: NaN before Inf, and accidents before masks."""
    found: list[Taint] = [taint for taint in taints if taint is not None]
    return min(found, key=lambda t: (not t.has_nan, t.written_out, t.value.serial), default=None)


def _unchecked_origin(value: Value) -> Value:
    """Goes back through calls that only move values, to where the non-finite ones came in."""
    for _ in range(MAX_MOVES):
        if value.total is not None or value.taint is not None or value.op.creates_nonfinite:
            break
        sources = [source for source in value.inputs if source.dtype in measure.INEXACT]
        unchecked = [source for source in sources if source.taint or source.total is None]
        if not unchecked:
            break
        value = max(unchecked, key=lambda source: (source.taint is not None, _may_be_bad(source)))
    return value


def _may_be_bad(value: Value) -> bool:
    tensor = tensor_of(value)
    return tensor is None or not measure.reads_at_once(tensor) or measure.is_bad(measure.total(tensor))
