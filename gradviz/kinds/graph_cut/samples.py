"""Finds draws from a distribution that a loss depends on in a way that only `rsample` can differentiate."""

from collections.abc import Iterator

from gradviz.analysis import lineage
from gradviz.kinds.graph_cut import cuts
from gradviz.model.facts import BackwardPass
from gradviz.model.operators import Trait
from gradviz.model.records import Leaf, Value

_HAVE_RSAMPLE = ("Normal.sample", "Distribution.sample")
"""The second is inherited by the distributions that define only `rsample`."""


def find(backward: BackwardPass) -> Iterator[Value]:
    """The cuts behind such draws, where the same loss trains the network that made the distribution."""
    if not any(_is_draw(value) for value in backward.recent if value.no_grad):
        return
    values = sorted(lineage.ancestors(backward.roots), key=lambda value: value.serial)
    draws: dict[object, Value] = {}
    for cut in values:
        if cut.no_grad and _is_draw(cut) and cuts.is_cut(cut):
            draws.setdefault(cut.site.frames, cut)
    for cut in draws.values():
        makers = set(cuts.leaves_behind(cut))
        if not makers.isdisjoint(backward.gradients) and _needs_a_path(cut, makers, values, backward):
            yield cut


def _is_draw(value: Value) -> bool:
    site = value.site
    return any(map(site.passes_through, _HAVE_RSAMPLE)) and not site.passes_through(
        "MixtureSameFamily.sample"
    )


def _is_in(value: Value, method: str) -> bool:
    return any(frame.code.co_name == method for frame in value.site.library)


def _needs_a_path(cut: Value, makers: set[Leaf], values: list[Value], backward: BackwardPass) -> bool:
    """`drawn` are the values that would have had a gradient path, and `scored` come from their `log_prob`."""
    drawn, scored, dependent = {cut}, set[Value](), {cut}
    for value in values:
        if dependent.isdisjoint(value.inputs):
            continue
        dependent.add(value)
        if _is_in(value, "log_prob") or not scored.isdisjoint(value.inputs):
            scored.add(value)
            if not _is_in(value, "log_prob") and _weights_a_score(value, scored, dependent):
                return False
        is_fed_back = value.op.has(Trait.LAYER) and any(source.leaf in makers for source in value.inputs)
        is_stopped = value.op.has(Trait.DETACHES) or cuts.is_discrete(value) or value.no_grad
        goes_on = _is_in(value, "sample") or not (is_stopped or is_fed_back or _is_in(value, "log_prob"))
        if goes_on and not drawn.isdisjoint(value.inputs):
            drawn.add(value)
    acts = (lineage.walk([escape], lambda value: not value.requires_grad) for escape in backward.escapes)
    is_acted_on = any(not each.requires_grad and each in drawn for behind in acts for each in behind)
    return not drawn.isdisjoint(backward.roots) and not (scored and is_acted_on)


def _weights_a_score(value: Value, scored: set[Value], dependent: set[Value]) -> bool:
    """Whether log-probabilities are put to use as REINFORCE and importance sampling do."""
    if value.op.has(Trait.EXPONENTIAL, Trait.SOFTMAX):
        return True
    weights = (each for each in value.inputs if not (each in scored and each.requires_grad))
    return value.op.has(Trait.MULTIPLICATION) and any(
        each in dependent or not lineage.is_scalar(each) for each in weights
    )
