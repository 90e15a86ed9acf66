"""Finds draws from a distribution that a loss depends on in a way that only `rsample` can differentiate."""

from collections.abc import Iterator
from itertools import islice

from gradviz.analysis import lineage
from gradviz.kinds.graph_cut import cuts
from gradviz.model.facts import BackwardPass
from gradviz.model.operators import Trait
from gradviz.model.records import Leaf, Value

MAX_DRAWS = 8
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
    makers = {cut: set(cuts.leaves_behind(cut)) for cut in islice(draws.values(), MAX_DRAWS)}
    trained = (cut for cut in makers if not makers[cut].isdisjoint(backward.gradients))
    users = {
        cut: found for cut in trained if (found := _users(cut, makers[cut], values, backward)) is not None
    }
    for cut in users:
        # In wake-sleep, two networks make each other's training data.
        if not any(
            users[cut] & makers[other] and users[other] & makers[cut] for other in users.keys() - {cut}
        ):
            yield cut


def _is_draw(value: Value) -> bool:
    site = value.site
    return any(map(site.passes_through, _HAVE_RSAMPLE)) and not site.passes_through(
        "MixtureSameFamily.sample"
    )


def _is_in(value: Value, method: str) -> bool:
    return any(frame.code.co_name == method for frame in value.site.library)


def _users(cut: Value, makers: set[Leaf], values: list[Value], backward: BackwardPass) -> set[Leaf] | None:
    """The weights that are applied to a draw, or None if the loss needs no path through it.

    `drawn` are the values that would have had such a path, and `scored` come from their log-probability.
    """
    drawn, scored, dependent, made, users = {cut}, set[Value](), {cut}, set[Value](), set[Leaf]()
    for value in values:
        if dependent.isdisjoint(value.inputs):
            if value.requires_grad and (value.leaf in makers or not made.isdisjoint(value.inputs)):
                made.add(value)
            continue
        dependent.add(value)
        # A log-probability that is written by hand starts from the draw less its mean.
        is_inside = _is_in(value, "log_prob")
        is_deviation = value.op.has(Trait.SUBTRACTION) and any(
            v in drawn and not v.requires_grad for v in value.inputs
        )
        is_score = (is_inside or is_deviation) and not made.isdisjoint(value.inputs)
        if is_score or not scored.isdisjoint(value.inputs):
            scored.add(value)
            if not is_inside and _weights_a_score(value, scored, dependent):
                return None
        is_fed_back = value.op.has(Trait.LAYER) and any(source.leaf in makers for source in value.inputs)
        is_stopped = value.op.has(Trait.DETACHES) or cuts.is_discrete(value) or value.no_grad
        goes_on = _is_in(value, "sample") or not (is_stopped or is_fed_back or is_score)
        if goes_on and not drawn.isdisjoint(value.inputs):
            drawn.add(value)
            users.update(source.leaf for source in value.inputs if source.leaf)
    acts = (lineage.walk([escape], lambda value: not value.requires_grad) for escape in backward.escapes)
    is_acted_on = any(not each.requires_grad and each in drawn for behind in acts for each in behind)
    return None if drawn.isdisjoint(backward.roots) or (scored and is_acted_on) else users


def _weights_a_score(value: Value, scored: set[Value], dependent: set[Value]) -> bool:
    """Whether log-probabilities are put to use as REINFORCE and importance sampling do."""
    if value.op.has(Trait.EXPONENTIAL, Trait.SOFTMAX):
        return True
    weights = (each for each in value.inputs if not (each in scored and each.requires_grad))
    return value.op.has(Trait.MULTIPLICATION, Trait.MIXING) and any(
        each in dependent or not lineage.is_scalar(each) for each in weights
    )
