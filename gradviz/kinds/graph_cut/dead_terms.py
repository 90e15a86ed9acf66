"""Finds terms that are added to a loss without the gradient path that they were meant to have."""

from collections.abc import Iterator
from typing import NamedTuple

from gradviz import operators
from gradviz.analysis import lineage, naming
from gradviz.kinds.graph_cut import cuts
from gradviz.model.facts import BackwardPass
from gradviz.model.operators import Trait
from gradviz.model.records import Value
from gradviz.source import flow, names
from gradviz.source.syntax import Span

Term = Value | Span


class DeadTerm(NamedTuple):
    """`total` is the call that adds it to the loss."""

    name: str
    total: Value
    cut: Value


def find(backward: BackwardPass) -> Iterator[DeadTerm]:
    for root in filter(lineage.is_scalar, backward.roots):
        terms = lineage.terms(root)
        for total in filter(lineage.is_linear, terms):
            for term, found in _dead_operands(total, backward):
                accidents = (cut for cut in found if _is_accident(cut, term, terms, total, backward))
                if (cut := next(accidents, None)) is not None:
                    yield DeadTerm(_term_name(term) if isinstance(term, Value) else term.text, total, cut)


def _dead_operands(total: Value, backward: BackwardPass) -> Iterator[tuple[Term, list[Value]]]:
    """What a sum in the loss adds without a graph, each with the cuts behind it."""
    if not _adds_terms(total):
        return
    for term in total.inputs:
        if not any(map(_is_trained, lineage.walk([term], lambda v: v.requires_grad and v.leaf is None))):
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
    if value.op is operators.OUTSIDE and value.requires_grad:
        return True
    if (leaf := value.leaf) is None:
        return False
    return bool(leaf.is_parameter or leaf.optimizer or (leaf.site and leaf.name and leaf.gradient_read))


def _is_accident(cut: Value, term: Term, terms: list[Value], total: Value, backward: BackwardPass) -> bool:
    """Whether a cut behind a term of the loss withholds a gradient that the term was meant to give."""
    earlier = [each for each in backward.earlier if each.accumulates]
    sources = [source for source in cut.inputs if source.requires_grad]
    was_spent = any(source.last_node - 1 in each.numbers for source in sources for each in earlier)
    if was_spent or cut not in backward.recent:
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


def _term_name(term: Value) -> str:
    named = map(naming.name_of, lineage.walk([term], lambda value: value.op.has(Trait.PRODUCT, Trait.CAST)))
    return next(filter(None, named), None) or naming.text_of(term)
