from functools import partial

from gradviz.analysis import naming, words
from gradviz.analysis.rewrites.locate import own_call
from gradviz.analysis.rewrites.offer import changing, offers, require
from gradviz.kinds.base import Rule
from gradviz.model.experiments import DerivativeTested, FunctionTested
from gradviz.model.facts import Fact
from gradviz.model.findings import Finding, Severity
from gradviz.model.places import Fix
from gradviz.model.records import Value
from gradviz.report import Symptom
from gradviz.source import names, packages
from gradviz.source.edits import Patch
from gradviz.source.search import called, keyword
from gradviz.source.syntax import innermost, location

NOTICEABLE = 0.01


class WrongGradient(Rule):
    """The gradient is not the derivative of the loss.

    Only a [deep trace](../deep.md) finds this. It plays part of a step again in float64, and compares the
    gradient with a finite difference. Two things are tested:

    - A custom `Function`: what its `backward` really returned, against the calls that its `forward` made.
    - A result of `torch.autograd.grad` without `create_graph=True` that becomes part of a loss. Backward then
      takes it for a constant.

    A `forward` that rounds, thresholds or returns its operand has no useful derivative, so straight-through
    estimators, surrogates and gradient reversal are left alone. So is a derivative that goes into the model
    again, as in adversarial training, and one with respect to parameters. A `backward` that returns nothing,
    passes its gradient on, clamps, or belongs to an installed package may be meant so, and gets a note.

    The culprit is the call of the `Function`, or of `autograd.grad`.
    """

    kind = "wrong-gradient"
    order = 130
    facts = (FunctionTested, DerivativeTested)
    needs_experiment = True

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, FunctionTested) and fact.error > fact.rounding:
            if not (fact.is_flat or fact.is_identity or fact.jumps):
                cause = location(fact.call.site), _doubt(fact) is None
                self.add(cause, partial(self._of_function, fact), count=1)
        elif isinstance(fact, DerivativeTested) and fact.error > NOTICEABLE:
            self._note_derivative(fact)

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
                _evidence(fact.measured, fact.claimed),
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


def _evidence(measured: float, claimed: float) -> str:
    return (
        f"along one direction, a finite difference in float64 has the slope {words.number(measured)}, "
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
