from functools import partial

from gradviz.analysis import naming
from gradviz.analysis.rewrites.offer import changing, need, offers, require
from gradviz.kinds.base import Rule
from gradviz.model.facts import BackwardPass, Fact
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.model.records import Value
from gradviz.source.edits import Patch
from gradviz.source.syntax import Span, location

_WRAPPER = "DistributedDataParallel.forward"


class RanksDiffer(Rule):
    """Replicas that should be equal drift apart.

    `DistributedDataParallel` averages the gradients of a pass only if the forward call went through it. Call
    `model.module(...)`, or the model from before it was wrapped, and each rank trains a model of its own.

    Each rank notes such a call, and saves a checksum of its parameters after some steps. When the ranks'
    traces are merged, checksums that differ make the warning, and equal ones withdraw the note. gradviz
    makes no collective call of its own. Parameters that the program writes itself, as to average them, are
    not compared.

    The culprit is the call that bypasses the wrapper or, if none was seen, the step.
    """

    kind = "ranks-differ"
    order = 114
    facts = (BackwardPass,)

    def observe(self, fact: Fact) -> None:
        if not isinstance(fact, BackwardPass) or fact.nested or not fact.nodes:
            return
        if any(leaf.is_replicated for leaf in fact.gradients):
            calls = [node.value for node in fact.nodes if node.value and node.value.module]
            using = [call for call in calls if any(v.leaf and v.leaf.is_replicated for v in call.inputs)]
            if using and not any(_WRAPPER in call.site.wrappers for call in using):
                self.add(location(fact.site), partial(self._finding, fact, using[-1]), count=1)

    def _finding(self, backward: BackwardPass, first: Value) -> Finding:
        call = naming.model_call(first.site)
        return self.finding(
            "note",
            "the model is called past `DistributedDataParallel`, so its gradients are not averaged",
            call or backward.site,
            label="bypasses the wrapper",
            step=backward.step,
            names=naming.one_per_layer(naming.leaf_names(backward.gradients)),
            help=["call the wrapper itself; only its `forward` has the ranks exchange their gradients"],
            fixes=partial(offers, partial(_through_wrapper, call)),
        )


def _through_wrapper(call: Span | None) -> Fix:
    inner, patch = need(need(call).part("func")), Patch()
    require(getattr(inner.node, "attr", None) == "module")
    patch.unwrap(inner, need(inner.part("value")))
    return changing(patch, "Call the wrapper", "Every rank then follows the mean of all their gradients.")
