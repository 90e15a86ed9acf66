"""Reports the non-finite values that a light trace meets at rest, and marks them for later steps."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from traceback import walk_tb

from msgspec.structs import replace
from torch import Tensor

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import streams
from gradviz.capture.compat.chains import grad_fn
from gradviz.capture.light.births import Births
from gradviz.capture.light.habits import Habits
from gradviz.capture.light.matching import Match
from gradviz.capture.measure import layout, numbers
from gradviz.capture.measure.numbers import Numbers
from gradviz.capture.names import variables
from gradviz.capture.nonfinite import DamageWatch, Taints
from gradviz.capture.nonfinite.damage import names_of
from gradviz.capture.nonfinite.gradients import GradientWatch
from gradviz.capture.nonfinite.withheld import Spell, scalars_behind
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import Modules, Values, Walk, tensors_of
from gradviz.model.facts import BackwardPass, Damage, UnseenForward
from gradviz.model.findings import Phase
from gradviz.model.records import NO_NODE, Leaf, Site, Taint

_STATISTICS = (".running_mean", ".running_var")


@dataclass(eq=False)
class Spoilage:
    _clock: Clock
    _outlet: Outlet
    _values: Values
    _taints: Taints
    _damage: DamageWatch
    _births: Births
    _habits: Habits
    _modules: Modules

    def __post_init__(self) -> None:
        self._latest: Taint | None = None

    def in_loss(self, root: Tensor, site: Site, loss: float | None) -> Taint:
        taint, found = self._birth_of(root, site, is_loss=True)
        self._damage.after_backward(self._pass(found, site, loss), [], {})
        self._damage.report(taint, "loss", site, value=found.precedent and found.precedent.roots[0])
        if _is_in_parameter(taint):
            self._mark_parameters(self._values.leaves.all(), site, taint)
        self._latest = taint
        return taint

    def _birth_of(self, result: Tensor, site: Site, is_loss: bool) -> tuple[Taint, Match]:
        """A parameter that was reported as spoiled keeps its cause."""
        earlier = self._reported_in(tensors_of(self._values.leaves.all()).values())
        taint, found = self._births.in_forward(result, site, is_loss)
        if earlier is not None and _is_in_parameter(taint):
            taint = earlier
        elif earlier is not None:  # the graph may have kept only a copy of the parameter, or nothing
            taint = self._reported_in(Walk(self._clock.time_of, [grad_fn(result)]).leaves.values()) or taint
        return taint, found

    def _reported_in(self, tensors: Iterable[Tensor]) -> Taint | None:
        taints = (value.taint for value in map(self._values.known, tensors) if value)
        return next((taint for taint in taints if taint and taint.reported), None)

    def in_gradients(
        self,
        spoiled: dict[Leaf, Tensor],
        site: Site,
        taint: Taint | None,
        root: Tensor | None,
        walk: Walk | None,
        watch: GradientWatch | None,
        scale: float,
    ) -> None:
        """They do damage only if an update applies them, which a GradScaler prevents."""
        if taint is None and root is not None:
            walk = walk or Walk(self._clock.time_of, ())
            taint, found = self._births.in_backward(root, site, spoiled, walk, watch)
            backward = self._pass(found, site, None)
            backward.loss_scale, backward.gradients = scale, dict.fromkeys(spoiled, float("nan"))
            self._damage.after_backward(backward, [], dict.fromkeys(spoiled, taint))
        self.mark_gradients(spoiled, site, taint, "backward")

    def mark_gradients(
        self, spoiled: dict[Leaf, Tensor], site: Site, taint: Taint | None, phase: Phase
    ) -> None:
        has_nan = numbers.any_holds_nan([*spoiled.values()])
        taint = taint or self._births.unplaced(site, phase, has_nan, spoiled)
        for gradient in spoiled.values():
            value = self._values.value_of(gradient, site)
            self._taints.mark(value, value.taint or taint)

    def after_update(self, leaves: list[Leaf], norms: Numbers, site: Site, step: int, phase: Phase) -> Taint:
        """For a device's gradients, which are read once the update has been made or skipped."""
        if (taint := self._latest) is None or taint.step != step:
            spoiled = numbers.bad_among(leaves, norms)[::-1]
            taint = self._births.unplaced(
                site, phase if spoiled else "update", numbers.has_nan(norms), spoiled
            )
            taint.step, self._latest = step, taint if spoiled else None
        self._report_parameters(leaves, site, taint)
        return taint

    def after_late_pass(
        self, leaves: list[Leaf], norms: Numbers, site: Site, step: int, scale: float
    ) -> None:
        """The program may have stopped at these gradients, or still have them."""
        taint, spoiled = (
            self.after_update(leaves, norms, site, step, "backward"),
            numbers.bad_among(leaves, norms),
        )
        if spoiled and not taint.reported:
            backward = self._pass(Match(), site, None)
            backward.step, backward.loss_scale = step, scale
            self._damage.after_backward(backward, [], dict.fromkeys(spoiled, taint))
        kept = {leaf: each.grad for leaf, each in tensors_of(spoiled).items() if each.grad is not None}
        still = dict(numbers.bad_among(kept.items(), numbers.norms([*kept.values()])))
        self.mark_gradients(still, site, taint, "backward")

    def audit_statistics(self) -> None:
        """A batch that got no backward may have left NaN in statistics that only evaluation uses."""
        if self._damage.has_reported or (streams.HAS_CUDA and streams.is_making_graph()):
            return
        statistics = (pair for pair in self._modules.buffers() if pair[0].endswith(_STATISTICS))
        buffers = {name: each for name, each in statistics if self._values.known(each)}  # not an idle model's
        norms = numbers.norms([*buffers.values()])
        if names := tuple(name for name, norm in zip(buffers, norms, strict=True) if norm != norm):
            taint = self._births.unplaced(Site(), "forward", has_nan=True)
            for name in names:
                self._taints.mark(self._values.value_of(buffers[name], Site()), taint)
            self._damage.report(taint, "buffer", Site(), names)

    def at_end(self, error: BaseException | None, site: Site) -> None:
        """A program may raise at a NaN, or leave its loop, before any backward sees it."""
        unspent, has_raised = self._unspent(error), isinstance(error, Exception)
        result = next((each for each in unspent if numbers.is_bad(numbers.norms([each])[0])), None)
        leaves, unplaced = self._values.leaves.all(), self._births.unplaced(site, "input", True)
        if result is None or (not has_raised and result.numel() > 1):
            self._report_parameters(leaves, site, unplaced)
            if not any(each.numel() == 1 for each in unspent) and not isinstance(error, KeyboardInterrupt):
                self._note_unseen_loss(has_exited=error is not None)
            return
        taint, found = self._birth_of(result, site, is_loss=False)
        self._report_parameters(leaves, site, taint if _is_in_parameter(taint) else unplaced)
        if not has_raised:
            self._outlet.report(Damage(taint=taint, to="reading", site=site, step=self._clock.step))
            if found.precedent is not None:  # it has the graph of a training loss
                self._damage.after_backward(self._pass(found, site, None), [], {})
                self._damage.withhold(Spell(taint, site, self._clock.step, self._clock.last_pass))
            return
        self._damage.after_backward(self._pass(found, site, None), [], {})
        describe = partial(self._values.describe, operators.OUTSIDE, (site, None))
        self._taints.note_use(describe((describe((), result, True, taint),), result, False))

    def _unspent(self, error: BaseException | None) -> list[Tensor]:
        """The results since the last pass that the program still has, the latest first."""
        given = [
            each
            for frame, _ in walk_tb(error.__traceback__ if error else None)
            for each in variables.of_frame(frame).values()
        ]
        held = [*(each for each in given if type(each) is Tensor), *(each for _, each in self._births.held())]
        made = {
            self._clock.time_of(node): each
            for each in held
            if each.dtype in layout.INEXACT and (node := grad_fn(each)) is not None
        }
        return [made[time] for time in sorted(made, reverse=True) if time >= self._clock.last_pass]

    def _note_unseen_loss(self, has_exited: bool) -> None:
        """Enough nodes were made since the last pass to reach a loss."""
        made = self._clock.now() - self._clock.last_pass
        for precedent in self._habits.precedents(None):
            losses = [each.last_node for each in scalars_behind(precedent.roots) if each.last_node != NO_NODE]
            if losses and made >= min(losses) - min(node.number for node in precedent.nodes) > 0:
                self._outlet.report(UnseenForward(precedent.site, self._clock.step, has_exited))
                return

    def _report_parameters(self, leaves: list[Leaf], site: Site, taint: Taint) -> None:
        if spoiled := self._mark_parameters(leaves, site, taint):
            if (sighting := taint.sighting) is not None and not sighting.leaves:
                sighting.leaves, sighting.in_parameter = tuple(spoiled), True
                taint.has_nan = numbers.any_holds_nan([*tensors_of(spoiled).values()])
            self._damage.report(taint, "parameter", site, names_of(spoiled), taint.step)

    def _mark_parameters(self, leaves: Iterable[Leaf], site: Site, taint: Taint) -> list[Leaf]:
        """Returns those that are not finite and had no cause yet. One that gets no gradient may be a mask."""
        tensors = tensors_of(leaf for leaf in leaves if leaf.optimizer and leaf.optimizer.steps)
        spoiled = []
        for (leaf, tensor), norm in zip(tensors.items(), numbers.norms([*tensors.values()]), strict=True):
            if numbers.is_bad(norm) and (value := self._values.value_of(tensor, site)).taint is None:
                self._taints.mark_weight(value, taint)
                spoiled.append(leaf)
        return spoiled

    def _pass(self, found: Match, site: Site, loss: float | None) -> BackwardPass:
        """What a finding draws. No rule is told of it as a pass."""
        blank = BackwardPass(site=site, step=0, roots=(), accumulates=True, retained=False)
        return replace(found.precedent or blank, site=site, step=self._clock.step, loss=loss)


def _is_in_parameter(taint: Taint) -> bool:
    return taint.sighting is not None and taint.sighting.in_parameter
