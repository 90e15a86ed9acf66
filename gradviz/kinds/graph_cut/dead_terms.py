"""Finds terms that are added to a loss without the gradient path that they were meant to have."""

from collections.abc import Iterator
from typing import NamedTuple

from gradviz import operators
from gradviz.analysis import lineage, naming
from gradviz.kinds.graph_cut import cuts
from gradviz.model.facts import BackwardPass
from gradviz.model.records import Leaf, Value
from gradviz.source import flow, names
from gradviz.source.syntax import Span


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


def _dead_operands(total: Value, backward: BackwardPass) -> list[tuple[Value | Span, list[Value]]]:
    """What a sum in the loss adds without a graph, each with the cuts behind it."""
    family = total.op.family
    # Subtracting a constant per element is how baselines and reference log-probabilities are used.
    if family not in ("add", "stack", "cat", "setitem") and not (
        family in ("sub", "rsub") and lineage.is_scalar(total)
    ):
        return []
    if family in ("stack", "cat", "setitem") and not all(
        map(lineage.is_scalar, total.inputs[family == "setitem" :])
    ):
        return []
    found: list[tuple[Value | Span, list[Value]]] = []
    for term in total.inputs:
        sources = lineage.ancestors([term], lambda value: value.requires_grad and value.leaf is None)
        if not any(
            (value.op is operators.OUTSIDE and value.requires_grad)
            or (value.leaf and _is_trained(value.leaf))
            for value in sources
        ):
            found.append((term, cuts.behind([term], backward)))
    if len(total.inputs) == 1 and total.total != total.inputs[0].total and not total.site.library:
        escapes = [
            escape
            for escape in backward.escapes
            if lineage.is_scalar(escape) and not cuts.is_discrete(escape)
        ]
        for operand in filter(None, (names.argument(total.site, position) for position in (1, 0))):
            if fed := [
                e for e in escapes if e.serial < total.serial and flow.feeds(e.site, total.site, operand)
            ]:
                in_graph = {node.value for node in backward.nodes}
                return [
                    *found,
                    (operand, [cut for cut in cuts.behind(fed, backward) if in_graph.isdisjoint(cut.inputs)]),
                ]
    return found


def _is_trained(leaf: Leaf) -> bool:
    return (
        leaf.is_parameter
        or leaf.optimizer is not None
        or (leaf.site is not None and leaf.name is not None and leaf.gradient_read)
    )


def _is_accident(
    cut: Value, term: Value | Span, terms: list[Value], total: Value, backward: BackwardPass
) -> bool:
    """Whether a cut behind a term of the loss withholds a gradient that the term was meant to give."""
    earlier = [each for each in backward.earlier if each.accumulates]
    sources = [source for source in cut.inputs if source.requires_grad]
    if cut not in set(backward.recent) or any(
        s.last_node - 1 in each.numbers for s in sources for each in earlier
    ):
        return False
    trained = [leaf for leaf in cuts.leaves_behind(cut) if not leaf.rewritten or leaf.optimizer]
    if not any(leaf.optimizer or leaf in backward.gradients for leaf in trained):
        return False  # a teacher or a target network
    # A straight-through estimator adds the same values twice: once with, once without their graph.
    mirrored = lineage.ancestors(sources, lambda value: value.op.family in ("add", "sub", "neg"))
    if cut.op is not operators.AUTOGRAD_GRAD and any(
        value in terms and value.shape == total.shape for value in mirrored
    ):
        return False
    # With a fixed copy of its own output as the target, a model's loss has constant parts by design.
    return cut not in lineage.ancestors(
        each for each in total.inputs if each.requires_grad and each is not term
    )


def _term_name(term: Value) -> str:
    named = (
        naming.name_of(value)
        for value in lineage.ancestors([term], lambda v: v.op.family in operators.PRODUCTS | operators.CASTS)
    )
    return next(filter(None, named), None) or naming.text_of(term)
