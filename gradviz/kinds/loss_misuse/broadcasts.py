"""Finds a column and a row of the same length that broadcast to a square on their way to a loss."""

import math

from gradviz.analysis import lineage
from gradviz.model.facts import BackwardPass
from gradviz.model.operators import Trait
from gradviz.model.records import Value

MIN_LENGTH = 3
_REDUCTIONS = (Trait.TOTAL, Trait.MEAN, Trait.LENGTH, Trait.DISTANCE_LOSS)


def joint_shape(first: Value, second: Value) -> list[int]:
    rank = max(len(first.shape), len(second.shape))
    padded = [(1,) * (rank - len(value.shape)) + tuple(value.shape) for value in (first, second)]
    return list(map(max, *padded))


def crosses(first: Value, second: Value) -> bool:
    """Whether broadcasting makes both operands larger."""
    return math.prod(joint_shape(first, second)) > max(math.prod(first.shape), math.prod(second.shape))


def find(backward: BackwardPass) -> list[list[Value]]:
    """For each tensor whose shape is at fault, the calls that broadcast it or what came of it, in order."""
    if not any(map(_pairs_up, backward.recent)):
        return []
    terms = _terms(backward)
    errors = {each for term in terms if (each := _plain_error(term))}
    calls, on_the_way = set(errors), set(terms)
    one_per_line = {term.site: term for term in terms}  # a loop's terms are alike, and a search is long
    for term in one_per_line.values():
        if term.op.has(*_REDUCTIONS) and lineage.is_scalar(term):
            for square in filter(_is_square, term.inputs):
                if found := _misshapen(square, term, errors, on_the_way):
                    calls.update(found, [term] * any(_is_column(each) for each in term.inputs))
    groups: dict[Value, list[Value]] = {}
    firsts = {call.site: call for call in sorted(calls, key=lambda call: -call.serial)}
    for call in sorted(firsts.values(), key=lambda call: call.serial):
        if _pairs_up(call):
            groups.setdefault(
                lineage.producer(max(call.inputs, key=lambda each: len(each.shape))), []
            ).append(call)
        elif groups:
            behind = set(lineage.walk(call.inputs, _is_square))
            for group in groups.values():
                group += [call] * (not behind.isdisjoint(group))
    return list(groups.values())


def reduces_by_axis(backward: BackwardPass) -> bool:
    """Whether the loss names an axis of a square, which a squeeze would take away."""
    partial = (term for term in _terms(backward) if term.op.has(*_REDUCTIONS) and not lineage.is_scalar(term))
    return any(_is_square(source) for term in partial for source in term.inputs)


def _terms(backward: BackwardPass) -> list[Value]:
    """The loss and what it adds up, also beneath a function of one number, such as the root of an RMSE."""

    def passes_on(value: Value) -> bool:
        return lineage.is_linear(value) or (value.requires_grad and all(map(lineage.is_scalar, value.inputs)))

    return lineage.ancestors(backward.roots, passes_on)


def _pairs_up(call: Value) -> bool:
    """Whether its operands have as many elements as each other, and each meets all of the other's."""
    if len(call.inputs) != 2:
        return False
    one, other = call.inputs
    is_reshaped = math.prod(one.shape) == math.prod(other.shape) and len(one.shape) != len(other.shape)
    return is_reshaped and crosses(one, other)


def _plain_error(term: Value) -> Value | None:
    """The difference in a hand-written squared or absolute error, if it broadcasts."""
    if not term.op.has(Trait.MAGNITUDE) or len(set(term.inputs)) != 1:
        return None
    difference = term.inputs[0]
    is_error = difference.op.has(Trait.SUBTRACTION) and _pairs_up(difference)
    return difference if is_error and sum(each.requires_grad for each in difference.inputs) == 1 else None


def _is_square(value: Value) -> bool:
    return len(value.shape) == 2 and value.shape[0] == value.shape[1] >= MIN_LENGTH


def _is_column(value: Value) -> bool:
    return len(value.shape) == 2 and value.shape[0] > value.shape[1] == 1


def _misshapen(square: Value, reduction: Value, errors: set[Value], terms: set[Value]) -> list[Value]:
    """The calls behind a square that were given a column, unless anything shows that pairs are meant."""
    region = [each for each in lineage.walk([square], _is_square) if _is_square(each)]
    is_error = not reduction.op.has(Trait.SUM) or any(each.op.has(Trait.MAGNITUDE) for each in region)
    compared = (
        [reduction] if reduction.op.is_loss else [each for each in region if is_error and _is_gap(each)]
    )
    is_target = any(not all(map(_is_square, each.inputs)) for each in compared)
    for value in region:
        is_elementwise = not value.op.has(Trait.MIXING, Trait.SOFTMAX, Trait.LOSS)
        is_transposed = value.op.view and not value.op.has(Trait.DETACHES)
        is_born = not any(map(_is_square, value.inputs))
        if is_transposed or not is_elementwise:
            return []
        if is_born:
            # Two scores that are set against each other, and not as an error, are being ranked.
            is_ranked = (
                not is_error and value.op.has(Trait.SUM) and all(v.requires_grad for v in value.inputs)
            )
            # An outer product that is only added up has no use.
            is_pointless = (
                is_target or value in errors or (value.op.has(Trait.MULTIPLICATION) and value in terms)
            )
            if is_ranked or not _may_be_accident(value) or (_is_spelled_out(value) and not is_pointless):
                return []
    return [value for value in region if any(map(_is_column, value.inputs))]


def _is_gap(call: Value) -> bool:
    """Whether it sets a prediction against a square target that has no graph."""
    targets = [each for each in call.inputs if _is_square(each) and not each.requires_grad]
    return call.op.has(Trait.SUBTRACTION) and call.requires_grad and bool(targets)


def _may_be_accident(call: Value) -> bool:
    if not call.op.has(Trait.ARITHMETIC) or not _pairs_up(call):
        return False
    one, other = map(lineage.producer, call.inputs)
    return one is not other and not lineage.is_parameter(one) and not lineage.is_parameter(other)


def _is_spelled_out(call: Value) -> bool:
    """Pairs are written `a[:, None] - b`."""
    column = max(call.inputs, key=lambda each: len(each.shape))
    made = lineage.walk([column], lambda value: len(value.inputs) == 1 and len(value.shape) == 2)
    return any(each.op.view and each.inputs and len(each.inputs[0].shape) == 1 for each in made)
