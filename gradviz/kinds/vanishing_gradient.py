import math
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from gradviz.analysis import health, lineage, naming, progress, words
from gradviz.analysis.drawing import Drawing
from gradviz.kinds.base import Rule
from gradviz.model.facts import BackwardPass, Fact, Update
from gradviz.model.findings import Finding
from gradviz.model.operators import Trait
from gradviz.model.records import Leaf, ModuleRecord, Site, Value
from gradviz.model.steps import Detail
from gradviz.model.training import Objective, Review
from gradviz.report import Report, mistrained

MIN_DEPTH = 5
SHRUNK = 1e-3
STEADY = 0.7
FADED = 1e-9
LEAST_MOVE = 3e-4
MAX_PASSES = 8


class _Layer(NamedTuple):
    """`size` is the root mean square of the weight's gradient."""

    call: Value
    weight: Leaf
    size: float


class VanishingGradient(Rule):
    """The gradient shrinks layer by layer, until the early layers do not learn.

    Each sigmoid passes on at most a quarter of its gradient, and a plain stack with small weights loses a
    share at every layer too. The last layer then fits the average answer, and the loss stops there.

    It is reported when, over five layers or more with no way around them, the gradient falls steadily to
    under a thousandth, a step all but leaves the first layer as it is, and the loss has not halved or has
    stopped well short of 0. Small gradients alone do not count: Adam rescales them, and a branch that starts
    at zero grows into its own.

    A layer whose gradient has fallen a billionfold while others still get theirs, as in a policy that has
    collapsed, gets a note.

    The culprit is the call of the first layer.
    """

    kind = "vanishing-gradient"
    order = 140
    facts = (BackwardPass, Update, Review)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._suspects: dict[Site, tuple[BackwardPass, list[_Layer]]] = {}
        self._moves: dict[Leaf, float] = {}
        self._ends: dict[Site, tuple[BackwardPass, BackwardPass]] = {}

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, BackwardPass):
            if (
                fact.gradients
                and not fact.nested
                and (fact.site in self._ends or len(self._ends) < MAX_PASSES)
            ):
                self._ends[fact.site] = self._ends.get(fact.site, (fact,))[0], fact
            if fact.detail >= Detail.GRAPH and len(fact.gradients) >= MIN_DEPTH and not fact.nested:
                self._suspects.pop(fact.site, None)
                if len(self._suspects) < MAX_PASSES and _vanishes(layers := _layers(fact)):
                    self._suspects[fact.site] = fact, layers
        elif isinstance(fact, Update) and self._suspects:
            firsts = {layers[0].weight for _, layers in self._suspects.values()}
            self._moves |= {u.leaf: u.ratio for u in fact.leaves if u.leaf in firsts and u.ratio is not None}
        elif isinstance(fact, Review):
            self._review(fact)

    def _review(self, review: Review) -> None:
        found = {}
        for backward, layers in self._suspects.values():
            objective = progress.of_leaves(review.objectives, [layers[0].weight])
            if (
                objective
                and self._moves.get(layers[0].weight, 0) < LEAST_MOVE
                and progress.is_held_back(objective)
            ):
                found[objective] = partial(self._finding, objective, backward, layers)
        for first, last in self._ends.values() if review.is_final else ():
            faded = _faded(first, last)
            if (objective := progress.of_leaves(review.objectives, faded)) and objective.is_finite:
                found.setdefault(objective, partial(self._fading, faded, first, last))
        self.restate(found)
        for objective in found:
            self.yield_to(objective, mistrained(objective.leaves))

    def _fading(self, faded: list[Leaf], first: BackwardPass, last: BackwardPass) -> Finding:
        starved, leaf = naming.leaf_names(faded), faded[-1]
        was, now = (words.rounded(each.gradients[leaf] / each.loss_scale) for each in (first, last))
        return self.finding(
            "note",
            f"the gradient of {naming.parameters(starved)} has faded away, and that of other layers has not",
            last.site,
            label="next to nothing reaches them",
            step=last.step,
            names=starved,
            notes=[f"for {naming.parameters(naming.leaf_names([leaf]))} it went from {was} to {now}"],
            help=["unless that part has converged, its output is saturated; try a lower learning rate"],
        )

    def _finding(self, objective: Objective, backward: BackwardPass, layers: list[_Layer]) -> Finding:
        first, last = layers[0], layers[-1]
        early, late = (words.code(each.weight.name or naming.expression(each.call)) for each in (first, last))
        starved = naming.leaf_names(each.weight for each in layers if each.size < SHRUNK * last.size)
        factor = (last.size / first.size) ** (1 / (len(layers) - 1))
        between = lineage.walk([last.call], lambda value: value.requires_grad)
        is_squashed = any(value.op.has(Trait.SATURATES) for value in between)
        move = self._moves.get(first.weight)
        return self.finding(
            "warning",
            f"the gradient shrinks over {len(layers)} layers, until {early} does not learn",
            first.call,
            label="next to no gradient gets back to here",
            step=backward.step,
            names=starved,
            notes=[
                f"it is {words.rounded(last.size)} per element at {late}, and {words.rounded(first.size)} at "
                f"{early}: each layer divides it by about {words.rounded(factor)}",
                None if move is None else f"a step changes that weight by {words.rounded(move)} of its size",
                health.describe_course(objective),
            ],
            help=[
                "use ReLU or GELU between the layers" if is_squashed else "initialise with `kaiming_normal_`",
                "a stack this deep also needs normalisation or skip connections",
            ],
            **Drawing(backward, [first.call]).showing([first.call], [first.call, layers[1].call, last.call]),
        )


def _layers(backward: BackwardPass) -> list[_Layer]:
    """The weights of the layers, in the order of their first use."""
    calls = {node.value for node in backward.nodes if node.value and node.value.op.has(Trait.MIXING)}
    found: dict[Leaf, _Layer] = {}
    for call in sorted(calls, key=lambda value: value.serial):
        weight = next((each.leaf for each in call.inputs if each.leaf and len(each.shape) > 1), None)
        if weight is not None and weight.size and weight in backward.gradients:
            size = backward.gradients[weight] / backward.loss_scale / math.sqrt(weight.size)
            found.setdefault(weight, _Layer(call, weight, size))
    layers = list(found.values())
    sizes = [each.size for each in layers] or [0.0]
    return _chain(layers) if min(sizes) < SHRUNK * max(sizes) else []


def _chain(layers: list[_Layer]) -> list[_Layer]:
    """Those that lead to the last one by one. A skip connection or a branch ends it."""
    by_call, chain = {each.call: each for each in layers}, layers[-1:]
    while True:
        inputs = [each for each in chain[0].call.inputs if each.requires_grad]
        behind = lineage.walk(inputs, lambda value: value.requires_grad and value not in by_call)
        before = [by_call[each] for each in behind if each in by_call]
        if len(before) != 1:
            return chain
        chain.insert(0, before[0])


def _faded(first: BackwardPass, last: BackwardPass) -> list[Leaf]:
    """The largest leaf of each layer speaks for it: a bias can have no gradient by design."""
    most, largest = max(last.gradients.values()), dict[ModuleRecord | None, Leaf]()
    for leaf in sorted(last.gradients, key=lambda leaf: leaf.size):
        largest[leaf.module] = leaf
    return [
        leaf
        for module, leaf in largest.items()
        if module and 0 < last.gradients[leaf] < FADED * min(most, first.gradients.get(leaf, 0.0))
    ]


def _vanishes(layers: list[_Layer]) -> bool:
    if len(layers) < MIN_DEPTH or not 0 < layers[0].size < SHRUNK * layers[-1].size < math.inf:
        return False
    factors = [later.size / earlier.size for earlier, later in pairwise(layers) if earlier.size]
    is_steady = sum(factor > 1 for factor in factors) >= STEADY * (len(layers) - 1)
    return is_steady and max(factors) < (layers[-1].size / layers[0].size) ** 0.6
