"""Reports non-finite values once they reach a loss, an applied gradient, a parameter or a buffer."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from gradviz import operators
from gradviz.capture import measure
from gradviz.capture.finite import ForwardCheck, inherited_taint, is_mask
from gradviz.capture.ledger import Ledger, tensor_of
from gradviz.capture.naming import Namer
from gradviz.model.facts import BackwardPass, Damage, LossCall
from gradviz.model.records import Leaf, Site, Taint, Value

CALLS_BEFORE_ERROR = 12
_ABOUT_VALUES = re.compile(
    r"\b(nans?|infs?|infinity|invalid values|converge|between 0 and 1|constraint)\b|finite\b",
    re.IGNORECASE,
)
HOPELESS_SKIPS = 24
"""After so many skipped steps in a row a GradScaler's scale is below 1/256, so scaling is not the cause."""


class DamageWatch:
    def __init__(self, ledger: Ledger, finite: ForwardCheck, namer: Namer) -> None:
        self._ledger = ledger
        self._finite = finite
        self._namer = namer
        self._backward: BackwardPass | None = None
        self._losses: tuple[LossCall, ...] = ()
        self._unapplied: tuple[Taint, list[Leaf]] | None = None
        self._bad_passes = 0
        self._updates = 0

    def after_backward(
        self, backward: BackwardPass, losses: list[LossCall], spoiled: dict[Leaf, Taint]
    ) -> None:
        self._backward, self._losses = backward, tuple(losses)
        for root in backward.roots:
            if root.taint is not None and _trains(backward):
                scaled_too_far = root.taint.trail()[0].value.site.passes_through("GradScaler.scale")
                if not scaled_too_far:
                    self.report(root.taint, "loss", backward.site, value=root)
        if not backward.accumulates or backward.nested:
            return
        self._bad_passes = self._bad_passes + 1 if spoiled else 0
        self._unapplied = (next(iter(spoiled.values())), list(spoiled)) if spoiled else None
        if self._unapplied and self._bad_passes == HOPELESS_SKIPS:
            self._report_unapplied()

    def note_update(self) -> None:
        self._updates += 1
        self._bad_passes = 0

    def written_to_leaf(self, leaf: Leaf, result: Value) -> None:
        self._updates += 1
        self._ledger.readings.ask((), lambda _: self._check_write(leaf, result))

    def _check_write(self, leaf: Leaf, result: Value) -> None:
        tensor, taint = leaf.alive(), inherited_taint(result)
        if taint is not None and isinstance(tensor, Tensor) and not is_mask(taint):
            self._ledger.value_of(tensor, result.site).taint = taint
            self.report(taint, "parameter", result.site, names_of([leaf]), result.step, value=result)

    def written_to_statistics(self, result: Value) -> None:
        """Batch norm updates its running statistics in a way that no version shows."""
        for source in result.inputs[1:]:
            tensor = tensor_of(source)
            if (
                source.taint is None
                and not source.requires_grad
                and tensor is not None
                and measure.bad_elements(tensor)
            ):
                source.taint = result.taint

    def audit_buffers(self, site: Site) -> None:
        if not self._finite.seen_any:
            return
        spoiled: dict[Taint, list[str]] = {}
        for module, record in self._ledger.sites.live_modules():
            for name, buffer in module.named_buffers(recurse=False):
                taint = (value := self._ledger.known(buffer)) and value.taint
                if (
                    taint
                    and taint.has_nan
                    and not taint.written_out
                    and taint.trail()[0].value is not value
                    and measure.is_bad(measure.total(buffer))
                ):
                    spoiled.setdefault(taint, []).append(f"{record.name or record.kind}.{name}")
        for taint, names in spoiled.items():
            self.report(taint, "buffer", site, tuple(names))

    def read_out(self, value: Value, site: Site) -> None:
        if (
            value.taint is not None
            and not value.taint.reported
            and not is_mask(value.taint)
            and any(map(_is_loss, value.taint.trail()))
        ):
            self._ledger.report(Damage(taint=value.taint, to="reading", site=site, step=self._ledger.step))

    def failed(self, error: BaseException | None, site: Site, taint: Taint | None = None) -> None:
        """Blames an exception on the non-finite values that the last calls were looking at."""
        last = self._finite.last_use
        if taint is None and last is not None and self._ledger.serial - last[0] <= CALLS_BEFORE_ERROR:
            taint = last[1] if _is_about_values(error) else None
        if taint is not None:
            self.report(taint, "error", site, error=f"{type(error).__name__}: {error}")

    def finish(self, site: Site) -> None:
        self.audit_buffers(site)
        if self._unapplied and self._backward and not self._updates:
            birth = self._unapplied[0].trail()[0].bad
            overflowed = birth is None or birth.dtype == "float16" or not birth.nan
            if self._backward.loss_scale == 1 or not overflowed:
                self._report_unapplied()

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
        step = self._ledger.step if step is None else step
        backward, losses = self._backward, self._losses
        damage = Damage(
            taint=taint, to=to, site=site, step=step, names=names, backward=backward, losses=losses, **detail
        )
        taint.reported = True
        self._ledger.report(damage)

    def _report_unapplied(self) -> None:
        if self._unapplied and self._backward:
            taint, leaves = self._unapplied
            self.report(taint, "unapplied", self._backward.site, names_of(leaves))


def names_of(leaves: Iterable[Leaf]) -> tuple[str, ...]:
    return tuple(leaf.name for leaf in leaves if leaf.name)


def _is_loss(stop: Taint) -> bool:
    """A loss's derivative does not count: under a GradScaler it overflows as a matter of course."""
    return stop.value.op.family in operators.LOSSES and stop.node is None


def _trains(backward: BackwardPass) -> bool:
    """Whether the pass starts from a loss. `autograd.grad` does if it asks for parameters' gradients."""
    of_parameters = any(target.leaf and target.leaf.is_parameter for target in backward.targets)
    return not backward.nested and (backward.accumulates or (of_parameters and backward.loss is not None))


def _is_about_values(error: BaseException | None) -> bool:
    """Shape errors and typos can happen next to a harmless NaN; these errors mean that it was checked."""
    return isinstance(error, AssertionError | ArithmeticError) or bool(_ABOUT_VALUES.search(str(error)))
