from collections.abc import Callable
from functools import partial

from gradviz.analysis import naming, words
from gradviz.analysis.rewrites.locate import own_call
from gradviz.analysis.rewrites.offer import changing, offers, require
from gradviz.kinds.base import Rule
from gradviz.model.experiments import DerivativeTested, FunctionTested, HookTested, Slopes, WriteTested
from gradviz.model.facts import Fact
from gradviz.model.findings import Finding, Severity
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Value
from gradviz.report import Symptom
from gradviz.source import names, packages
from gradviz.source.edits import Patch
from gradviz.source.search import called, keyword
from gradviz.source.syntax import innermost, location

NOTICEABLE = 0.01
ASTRAY = 0.5
PARALLEL = 0.999


class WrongGradient(Rule):
    """The gradient is not the derivative of the loss.

    Only a [deep trace](../deep.md) finds this. It plays part of a step again in float64, and compares the
    gradient with a finite difference. These are tested:

    - A custom `Function`: what its `backward` really returned, against the calls that its `forward` made.
      A `forward` that computes in NumPy or SciPy is called again, on copies.
    - A hook on a tensor or a module that changes a gradient.
    - A write to a computed tensor through `.data` or under `no_grad`, which backward leaves out.
    - A result of `torch.autograd.grad` without `create_graph=True` that becomes part of a loss. Backward then
      takes it for a constant.

    A `forward` that rounds, thresholds or returns its operand has no useful derivative, so straight-through
    estimators, surrogates and gradient reversal are left alone. So is a derivative that goes into the model
    again, as in adversarial training, and one with respect to parameters. A `backward` that returns nothing,
    passes its gradient on, clamps, or belongs to an installed package may be meant so, and gets a note.

    Stop-gradients are left alone, and so are writes that round or clamp, and hooks that scale, reverse, clip,
    mask, project or add noise. Another hook gets a warning if it changes the gradient in place and returns
    nothing, or turns it by over 60 degrees with no other tensor's help, and else a note.

    The culprit is the call of the `Function` or of `autograd.grad`, the line in the hook, or the write.
    """

    kind = "wrong-gradient"
    order = 130
    facts = (FunctionTested, HookTested, WriteTested, DerivativeTested)
    needs_experiment = True

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, FunctionTested) and fact.error > fact.rounding:
            if not (fact.is_flat or fact.is_identity or fact.jumps):
                cause = location(fact.call.site), _doubt(fact) is None
                self.add(cause, partial(self._of_function, fact), count=1)
        elif isinstance(fact, HookTested) and not _is_usual(fact):
            self._note(fact.call, fact.slopes, partial(self._of_hook, fact))
        elif isinstance(fact, WriteTested) and fact.error > NOTICEABLE and not fact.jumps:
            self._note(fact.call, fact.slopes, partial(self._of_write, fact))
        elif isinstance(fact, DerivativeTested) and fact.error > NOTICEABLE:
            self._note_derivative(fact)

    def _note(self, call: Value, slopes: Slopes | None, build: Callable[[str | None], Finding]) -> None:
        """Not if something else makes up for it, as a second hook may."""
        if slopes is None or abs(slopes.measured - slopes.claimed) > 0.1 * abs(slopes.here):
            evidence = slopes and _of_whole_loss(slopes)
            if not (evidence and self.support(call, evidence)):
                self.add(location(call.site), partial(build, evidence), count=1)

    def _of_hook(self, fact: HookTested, evidence: str | None) -> Finding:
        tensor, cosine = naming.name_of(fact.tensor), fact.cosine or 0.0
        hook = f"the hook {words.code(fact.name)}" if fact.name.isidentifier() else "a hook"
        is_mistake = fact.is_simple and (fact.returns_nothing or cosine < ASTRAY)
        return self.finding(
            "warning" if is_mistake else "note",
            f"{hook} changes the gradient of {words.code(tensor) if tensor else 'a tensor'}"
            + (" in place" if fact.returns_nothing else ""),
            fact.call,
            label="backward goes on with this",
            step=fact.call.step,
            names=[tensor, fact.name if fact.name.isidentifier() else None],
            notes=[
                evidence,
                f"the gradient after the hook has a cosine of {cosine:.2f} with the one before",
                None if is_mistake else "this may be meant, as in feedback alignment or preconditioning",
            ],
            help=["a hook that is only to look must return `None`, and leave its argument as it is"],
        )

    def _of_write(self, fact: WriteTested, evidence: str | None) -> Finding:
        tensor = naming.name_of(fact.tensor)
        reasons = {
            "it only makes some elements constant": fact.differs_only_where_flat,
            "the new values are not made from the old, as in a straight-through estimator": fact.is_replaced,
            "it only adds a term, as one would behind a stop-gradient": fact.call.op.has(Trait.SUM),
            "an installed package may approximate on purpose": not packages.is_direct(fact.call.site),
        }
        doubt = next((reason for reason, holds in reasons.items() if holds), None)
        return self.finding(
            "note" if doubt else "warning",
            f"{words.code(tensor) if tensor else 'a computed tensor'} is changed where autograd does not see "
            "it, so the gradient leaves the change out",
            fact.call,
            label="this has no derivative in backward",
            step=fact.call.step,
            names=[tensor],
            related=[naming.mention(fact.tensor, "made", "backward takes it for this result")],
            notes=[
                evidence,
                f"the write changes how it moves with the parameters by {fact.error:.0%}",
                doubt and f"this may be meant: {doubt}",
            ],
            help=["compute a new tensor, without `.data` or `no_grad`; the gradient then includes this step"],
        )

    def _note_derivative(self, fact: DerivativeTested) -> None:
        cause, evidence = location(fact.call.site), _evidence(fact.measured, fact.claimed)
        # Where the program stops other gradients on purpose, the three slopes do not line up like this.
        is_confirmed = abs(fact.measured - fact.mended) < 0.25 * abs(fact.claimed - fact.mended)
        if is_confirmed and not self.support(fact.call, evidence):
            self.add(cause, partial(self._of_derivative, fact, evidence), count=1)
            self.yield_to(cause, Symptom.NO_GRADIENT.of(fact.leaves))

    def _of_function(self, fact: FunctionTested) -> Finding:
        span, name = innermost(fact.call.site), words.code(fact.call.op.name)
        is_direct = span is not None and not packages.is_beneath(fact.call.site)
        given = span.arguments[fact.position : fact.position + 1] if span and is_direct else []
        operand = given[0].text if given else fact.leaf and fact.leaf.name
        shown = words.code(operand) if operand else f"operand {fact.position}"
        severity: Severity = "note" if (doubt := _doubt(fact)) else "warning"
        return self.finding(
            severity,
            f"the gradient that {name} returns for {shown} is not the derivative of its `forward`",
            fact.call,
            label="applied here",
            step=fact.call.step,
            names=[operand, fact.call.op.name, fact.leaf and fact.leaf.name],
            related=[naming.mention(fact.returned_by, "backward", "the gradient is computed here")],
            notes=[
                _evidence(
                    fact.measured,
                    fact.claimed,
                    "of `forward`, called on copies," if fact.was_called else "in float64",
                ),
                f"it is {words.rounded(fact.factor)} times the derivative, in every direction that was tried"
                if fact.factor
                else None,
                doubt and f"this may be meant: {doubt}",
            ],
            help=["correct `backward`, and check it with `torch.autograd.gradcheck` on float64 operands"],
        )

    def _of_derivative(self, fact: DerivativeTested, evidence: str) -> Finding:
        span = innermost(fact.call.site)
        name = next((each.text for each in names.targets(span.statement)), None) if span else None
        return self.finding(
            "note" if packages.is_beneath(fact.call.site) else "warning",
            f"{words.code(name) if name else 'a derivative'} is part of the loss, but was taken without "
            "`create_graph`, so backward treats it as a constant",
            fact.call,
            label="its result has no graph",
            step=fact.call.step,
            names=[name, *naming.one_per_layer(naming.leaf_names(fact.leaves))],
            related=[naming.mention(fact.backward, "backward", "gives the wrong gradient")],
            notes=[
                evidence,
                f"played again with a graph for the derivative, it gives {words.number(fact.mended)}",
            ],
            help=["pass `create_graph=True`, or detach the result if it is meant to be a constant"],
            fixes=partial(offers, partial(_create_graph, fact.call)),
        )


def _doubt(fact: FunctionTested) -> str | None:
    reasons = {
        "`backward` gives it no gradient at all": fact.is_missing,
        "`backward` passes its gradient straight through": fact.passes_on,
        "they differ only where `forward` is flat": fact.differs_only_where_flat,
        "`backward` clamps": fact.limits,
        "an installed package may approximate on purpose": packages.is_beneath(fact.call.site),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _is_usual(fact: HookTested) -> bool:
    is_scaled = fact.cosine is None or abs(fact.cosine) > PARALLEL
    return is_scaled or fact.keeps_signs or fact.projects or fact.draws


def _of_whole_loss(slopes: Slopes) -> str:
    is_all = abs(slopes.measured - slopes.claimed - slopes.here) < NOTICEABLE * abs(slopes.here)
    evidence = _evidence(slopes.measured, slopes.claimed, "of the loss in float64")
    return f"{evidence}; {'all' if is_all else words.number(slopes.here)} of the difference arises here"


def _evidence(measured: float, claimed: float, how: str = "in float64") -> str:
    return (
        f"along one direction, a finite difference {how} has the slope {words.number(measured)}, "
        f"where the gradient says {words.number(claimed)}"
    )


def _create_graph(value: Value) -> Fix:
    call, patch = own_call(value), Patch()
    require(called(call) == "grad" and len(getattr(call.node, "args", ())) <= 3)
    retained = keyword(call, "retain_graph")
    require(retained is None or retained.text == "True")
    patch.set_keyword(call, "create_graph", "True")
    return changing(
        patch, "Keep the derivative's graph", "The gradient then includes that of the derivative."
    )
