"""Finds terms that are added to a loss without the gradient path that they were meant to have."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from gradviz import operators
from gradviz.analysis import lineage, naming
from gradviz.kinds.graph_cut import cuts
from gradviz.model.facts import BackwardPass
from gradviz.model.operators import Trait
from gradviz.model.records import Leaf, OptimizerRecord, Site, Value
from gradviz.source import flow, names, packages
from gradviz.source.syntax import Span

Term = Value | Span
MAX_SEARCHES = 4


class DeadTerm(NamedTuple):
    """`total` is the call that adds it to the loss."""

    name: str
    total: Value
    cut: Value


class ForeignTerm(NamedTuple):
    """It is dead if an optimizer that it is `denied` to takes the pass, and none that it `served` does."""

    term: DeadTerm
    backward: BackwardPass
    served: set[OptimizerRecord]
    denied: set[OptimizerRecord]


def find(backward: BackwardPass) -> Iterator[DeadTerm]:
    """A line that adds a constant a thousand times is searched only a few times, as a search is long."""
    if not backward.escapes and not any(map(cuts.is_cut, backward.recent)):
        return
    searches = Counter[Site]()
    for root in filter(lineage.is_scalar, backward.roots):
        terms, alive = dict.fromkeys(lineage.terms(root)), _leading_to_training(root)
        for total in filter(_adds_terms, filter(lineage.is_linear, terms)):
            dead = [term for term in total.inputs if term not in alive]
            searches[total.site] += bool(dead) or len(total.inputs) == 1
            for term, found in _cuts(total, dead, backward) if searches[total.site] <= MAX_SEARCHES else ():
                accidents = (cut for cut in found if _is_accident(cut, term, terms, total, backward))
                if (cut := next(accidents, None)) is not None:
                    yield DeadTerm(_term_name(term) if isinstance(term, Value) else term.text, total, cut)


def of_other_optimizers(backward: BackwardPass) -> Iterator[ForeignTerm]:
    """The terms that a cut keeps off one of the optimizers whose parameters the rest of the loss reaches."""
    reached = _optimizers(backward.gradients)
    terms = (term for root in backward.roots for term in lineage.terms(root)) if len(reached) > 1 else ()
    totals = (
        total
        for total in terms
        if lineage.is_scalar(total) and total.op.has(Trait.ADDITION, Trait.SUBTRACTION)
    )
    for total in islice(totals, MAX_SEARCHES):
        for term in filter(lambda each: each.requires_grad, total.inputs):
            behind = lineage.walk([term], lambda value: value.requires_grad)
            served = _optimizers(value.leaf for value in behind if value.leaf)
            for cut in cuts.behind([term], backward)[:1] if served and served != reached else ():
                if denied := (_optimizers(cuts.leaves_behind(cut)) & reached) - served:
                    yield ForeignTerm(DeadTerm(_term_name(term), total, cut), backward, served, denied)


def _optimizers(leaves: Iterable[Leaf]) -> set[OptimizerRecord]:
    return {leaf.optimizer for leaf in leaves if leaf.optimizer}


def _leading_to_training(root: Value) -> set[Value]:
    alive: set[Value] = set()
    behind = lineage.walk([root], lambda value: value.requires_grad and value.leaf is None)
    for value in sorted(behind, key=lambda value: value.serial):
        has_graph = value.requires_grad and value.leaf is None
        if _is_trained(value) or (has_graph and not alive.isdisjoint(value.inputs)):
            alive.add(value)
    return alive


def _cuts(total: Value, dead: list[Value], backward: BackwardPass) -> Iterator[tuple[Term, list[Value]]]:
    """What a sum in the loss adds without a graph, each with the cuts behind it."""
    for term in dead:
        yield term, cuts.behind([term], backward)
    if len(total.inputs) == 1 and total.total != total.inputs[0].total and not total.site.library:
        earlier = (escape for escape in backward.escapes if escape.serial < total.serial)
        numbers = [escape for escape in earlier if lineage.is_scalar(escape) and not cuts.is_discrete(escape)]
        for operand in filter(None, (names.argument(total.site, at) for at in (1, 0) if numbers)):
            if fed := [number for number in numbers if flow.feeds(number.site, total.site, operand)]:
                in_graph = {node.value for node in backward.nodes}
                yield operand, [cut for cut in cuts.behind(fed, backward) if in_graph.isdisjoint(cut.inputs)]
                return


def _adds_terms(total: Value) -> bool:
    if total.op.has(Trait.JOINS, Trait.ASSIGNS_ITEM):
        return all(map(lineage.is_scalar, total.inputs[total.op.has(Trait.ASSIGNS_ITEM) :]))
    # Subtracting a constant per element is how baselines and reference log-probabilities are used.
    return total.op.has(Trait.ADDITION) or (total.op.has(Trait.SUBTRACTION) and lineage.is_scalar(total))


def _is_trained(value: Value) -> bool:
    # A Function that computes in NumPy does not show which operands gave it its graph.
    is_opaque = value.op.has(Trait.CUSTOM) and not any(each.requires_grad for each in value.inputs)
    if (value.op is operators.OUTSIDE or is_opaque) and value.requires_grad:
        return True
    if (leaf := value.leaf) is None:
        return False
    return bool(leaf.is_parameter or leaf.optimizer or (leaf.site and leaf.name and leaf.gradient_read))


def _is_accident(
    cut: Value, term: Term, terms: Container[Value], total: Value, backward: BackwardPass
) -> bool:
    """Whether a cut behind a term of the loss withholds a gradient that the term was meant to give."""
    earlier = [each for each in backward.earlier if each.accumulates]
    sources = [source for source in cut.inputs if source.requires_grad]
    was_spent = any(source.last_node - 1 in each.numbers for source in sources for each in earlier)
    if was_spent or cut not in backward.recent or _is_constant_by_nature(cut, term, total):
        return False
    trained = [leaf for leaf in cuts.leaves_behind(cut) if not leaf.rewritten or leaf.optimizer]
    if not any(leaf.optimizer or leaf in backward.gradients for leaf in trained):
        return False  # a teacher or a target network
    # A straight-through estimator adds the same values twice: once with, once without their graph.
    signed = lineage.walk(sources, lambda v: v.op.has(Trait.ADDITION, Trait.SUBTRACTION, Trait.NEGATION))
    if cut.op is not operators.AUTOGRAD_GRAD and any(v.shape == total.shape and v in terms for v in signed):
        return False
    # With a fixed copy of its own output as the target, a model's loss has constant parts by design.
    return cut not in lineage.walk(each for each in total.inputs if each.requires_grad and each is not term)


def _is_constant_by_nature(cut: Value, term: Term, total: Value) -> bool:
    """The log of an indicator is a flat density, and a library knows what it leaves out of its own loss."""
    if packages.is_beneath(cut.site) and packages.is_beneath(total.site):
        return True
    behind = lineage.walk([term] if isinstance(term, Value) and cuts.is_discrete(cut) else [])
    logs = (value for value in behind if value.op.has(Trait.LOG))
    return any(
        cut in lineage.walk(log.inputs, lambda v: v.op.has(Trait.CAST, Trait.MULTIPLICATION)) for log in logs
    )


def _term_name(term: Value) -> str:
    named = map(naming.name_of, lineage.walk([term], lambda value: value.op.has(Trait.PRODUCT, Trait.CAST)))
    return next(filter(None, named), None) or naming.text_of(term)
