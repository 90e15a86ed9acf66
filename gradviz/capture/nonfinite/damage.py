"""Reports non-finite values once they reach a loss, an applied gradient, a parameter or a buffer."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from gradviz.capture.clock import Clock
from gradviz.capture.measure import elements, numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.names import Namer
from gradviz.capture.nonfinite.taints import Taints, inherited_taint, is_mask
from gradviz.capture.nonfinite.withheld import RARE, Spell, Withheld
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import Modules, Values
from gradviz.model.facts import BackwardPass, Damage, LossCall
from gradviz.model.operators import Operator, Trait
from gradviz.model.records import Leaf, Site, Taint, Value

CALLS_BEFORE_ERROR = 12
_ABOUT_VALUES = re.compile(
    r"\b(nans?|infs?|infinity|invalid values|converge|between 0 and 1|constraint)\b|finite\b",
    re.IGNORECASE,
)
HOPELESS_SKIPS = 24
"""After so many skipped steps in a row a GradScaler's scale is below 1/256, so scaling is not the cause.

A program that skips so many losses in a row has met more than a bad batch.
"""


class _Unapplied(NamedTuple):
    """The gradients that a pass has spoiled."""

    taint: Taint
    leaves: list[Leaf]
    backward: BackwardPass

    @property
    def may_be_scaled_too_far(self) -> bool:
        birth = self.taint.trail()[0].bad
        return self.backward.loss_scale != 1 and (birth is None or birth.dtype == "float16" or not birth.nan)


@dataclass(eq=False)
class DamageWatch:
    """`_bad_passes` counts those since the last update, and `_bad_in_a_row` those since the last good one."""

    _clock: Clock
    _outlet: Outlet
    _values: Values
    _modules: Modules
    _readings: Readings
    _taints: Taints
    _namer: Namer

    def __post_init__(self) -> None:
        self._backward: BackwardPass | None = None
        self._losses: tuple[LossCall, ...] = ()
        self._unapplied: _Unapplied | None = None
        self._bad_passes = self._bad_in_a_row = self._bad_since = 0
        self._updates = 0
        self._has_discarded = self.has_reported = False
        self._withheld = Withheld()
        self._in_buffers: set[Taint] = set()

    def after_backward(
        self, backward: BackwardPass, losses: list[LossCall], spoiled: dict[Leaf, Taint]
    ) -> None:
        is_own = backward.accumulates and not backward.nested
        if is_own and not (spoiled and self._bad_passes):
            self._note_discarded()
        self._backward, self._losses = backward, tuple(losses)
        self._withheld.pass_by(backward.gradients, self._clock.last_pass, self._clock.now())
        if backward.trains:
            self._withheld.note_trained(backward.roots)
        for root in backward.roots:
            if root.taint is not None and backward.trains:
                scaled_too_far = root.taint.trail()[0].value.site.passes_through("GradScaler.scale")
                if not scaled_too_far:
                    self.report(root.taint, "loss", backward.site, value=root)
        if not is_own:
            return
        self._bad_passes = self._bad_passes + 1 if spoiled else 0
        self._bad_in_a_row = self._bad_in_a_row + 1 if spoiled else 0
        self._bad_since = backward.step if self._bad_in_a_row == 1 else self._bad_since
        self._unapplied = _Unapplied(next(iter(spoiled.values())), [*spoiled], backward) if spoiled else None
        if self._unapplied is None or self._unapplied.taint.reported:
            return
        is_replaced = self._bad_in_a_row == HOPELESS_SKIPS and any(map(_has_no_finite_gradient, spoiled))
        if self._bad_passes == HOPELESS_SKIPS or is_replaced:
            self._report_unapplied(HOPELESS_SKIPS)

    def note_update(self) -> None:
        self._updates += 1
        self._bad_passes = 0

    def written_to_leaf(self, leaf: Leaf, result: Value) -> None:
        self._updates += self._backward is not None  # before any pass, a write only initialises
        self._readings.after(self._check_write, leaf, result)

    def _check_write(self, leaf: Leaf, result: Value) -> None:
        tensor, taint = leaf.alive(), inherited_taint(result)
        if taint is not None and isinstance(tensor, Tensor) and not is_mask(taint):
            self._taints.mark(self._values.value_of(tensor, result.site), taint)
            self.report(taint, "parameter", result.site, names_of([leaf]), result.step, value=result)

    def foresee(self, op: Operator, inputs: tuple[Value, ...], site: Site) -> None:
        """Reports a write to a leaf that is about to spoil it, so that the trace can stop first."""
        self._readings.settle()
        absorbs_infinity = op.has(Trait.BOUNDED, Trait.DIVISION)
        for source in inputs:
            taint = source.taint
            if taint and not is_mask(taint) and (taint.has_nan or not absorbs_infinity):
                self.report(taint, "gradient", site)
                return

    def audit_buffers(self, site: Site) -> None:
        if not self._taints.seen_any:
            return
        spoiled = {id(each): taint for _, each in self._modules.buffers() if (taint := self._in_buffer(each))}
        new = [taint for taint in dict.fromkeys(spoiled.values()) if taint not in self._in_buffers]
        self._in_buffers = {*spoiled.values()}
        if not all(taint.reported for taint in new):
            self._namer.survey()
        for taint in new:
            names = (name for name, each in self._modules.buffers() if spoiled.get(id(each)) is taint)
            writer = taint.value.site if taint.value.op.has(Trait.KEEPS_STATISTICS) else site
            self.report(taint, "buffer", writer, tuple(names))

    def _in_buffer(self, buffer: Tensor) -> Taint | None:
        """A program may fill a buffer with NaN on purpose, but not by way of running statistics."""
        value = self._values.known(buffer)
        if value is None or (taint := value.taint) is None or not taint.has_nan:
            return None
        is_meant = taint.written_out and not taint.value.op.has(Trait.KEEPS_STATISTICS)
        if is_meant or taint.trail()[0].value is value:
            return None
        return taint if numbers.is_bad(numbers.total(buffer)) else None

    def read_out(self, call: Value, is_test: bool = False) -> None:
        """A tensor was turned into plain data, as a loss is for logging, or into a truth value."""
        self._readings.after(self._check_read, call, is_test, self._clock.last_pass)

    def _check_read(self, call: Value, is_test: bool, last_pass: int) -> None:
        if (taint := inherited_taint(call.inputs[0])) is None:
            return
        self._taints.note_use(call)
        if taint.reported or is_mask(taint):
            return
        loss = self._withheld.loss_behind(call.inputs[0], is_test)
        if loss is not None or any(map(_is_loss, taint.trail())):
            self._outlet.report(Damage(taint=taint, to="reading", site=call.site, step=call.step))
        if loss is not None and loss.first_node >= last_pass:
            self.withhold(Spell(taint, call.site, call.step, last_pass, loss))

    def withhold(self, new: Spell) -> None:
        """A training loss is not finite, and no backward has followed it yet."""
        if (spell := self._withheld.note(new)) and spell.losses == HOPELESS_SKIPS:
            self._report_withheld(spell)

    def failed(self, error: BaseException | None, site: Site, taint: Taint | None = None) -> None:
        """Blames an exception on the non-finite values that the last calls were looking at."""
        if self.blame_assert(error, site):
            return
        last = self._taints.last_use
        if taint is None and last is not None and self._values.made - last[0] <= CALLS_BEFORE_ERROR:
            taint = last[1] if _is_about_values(error) else None
        if taint is not None:
            self.report(taint, "error", site, error=f"{type(error).__name__}: {error}")

    def blame_assert(self, error: BaseException | None, site: Site) -> bool:
        """A device raises at some call after the one whose assert failed. Returns whether one has."""
        taint = self._report_asserted() if isinstance(error, RuntimeError) else None
        if taint is not None:
            self.report(taint, "error", site, error=f"{type(error).__name__}: {error}")
        return taint is not None

    def finish(self, site: Site) -> None:
        self._report_asserted()
        self.audit_buffers(site)
        if spell := self._withheld.unbroken(self._clock.last_pass):
            self._report_withheld(spell)
        if (last := self._unapplied) is None or last.may_be_scaled_too_far:
            return
        is_unscaled_end = last.backward.loss_scale == 1 and _trains_parameters(last)
        is_unscaled_end &= self._bad_passes >= (RARE if self._has_discarded else 1)
        if not self._updates or (is_unscaled_end and not last.taint.reported):
            self._report_unapplied(self._bad_passes)
        else:
            self._note_discarded()

    def report(
        self,
        taint: Taint,
        to: Any,
        site: Site,
        names: tuple[str, ...] = (),
        step: int | None = None,
        **detail: Any,
    ) -> None:
        if not taint.reported:
            self._namer.survey()
        step = self._clock.step if step is None else step
        backward, losses = self._backward, self._losses
        damage = Damage(
            taint=taint, to=to, site=site, step=step, names=names, backward=backward, losses=losses, **detail
        )
        taint.reported = self.has_reported = True
        if to == "parameter":
            self._taints.note_in_weights(taint)
        self._outlet.report(damage)

    def _report_asserted(self) -> Taint | None:
        if self._taints.asserted is None:
            return None
        call, taint = self._taints.asserted
        if not taint.reported:
            self.report(taint, "error", call.site, step=call.step)
        return taint

    def _report_withheld(self, spell: Spell) -> None:
        if not spell.taint.reported:
            self.report(spell.taint, "withheld", spell.site, step=spell.step, times=spell.losses)

    def _report_unapplied(self, times: int) -> None:
        if last := self._unapplied:
            step = self._bad_since if times > 1 else None
            self.report(last.taint, "unapplied", last.backward.site, names_of(last.leaves), step, times=times)

    def _note_discarded(self) -> None:
        """The program has got rid of them. Under a GradScaler that is a matter of course."""
        last, self._unapplied = self._unapplied, None
        if last and not last.taint.reported and last.backward.loss_scale == 1 and _trains_parameters(last):
            self._has_discarded, backward = True, last.backward
            self._outlet.report(
                Damage(
                    taint=last.taint,
                    to="discarded",
                    site=backward.site,
                    step=backward.step,
                    backward=backward,
                )
            )


def _trains_parameters(unapplied: _Unapplied) -> bool:
    return any(leaf.optimizer for leaf in unapplied.leaves)


def _has_no_finite_gradient(leaf: Leaf) -> bool:
    gradient = getattr(leaf.alive(), "grad", None)
    bad = None if gradient is None else elements.bad_elements(gradient)
    return bad is not None and bad.nan + bad.inf == bad.size > 1


def names_of(leaves: Iterable[Leaf]) -> tuple[str, ...]:
    return tuple(leaf.name for leaf in leaves if leaf.name)


def _is_loss(stop: Taint) -> bool:
    """A loss's derivative does not count: under a GradScaler it overflows as a matter of course."""
    return stop.value.op.is_loss and stop.node is None


def _is_about_values(error: BaseException | None) -> bool:
    """Shape errors and typos can happen next to a harmless NaN; these errors mean that it was checked."""
    return isinstance(error, AssertionError | ArithmeticError) or bool(_ABOUT_VALUES.search(str(error)))
