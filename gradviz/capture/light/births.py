"""Finds out where NaN or Inf was born in a step whose calls were not recorded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, streams
from gradviz.capture.compat.chains import root_of
from gradviz.capture.light.evidence import Evidence, Sign
from gradviz.capture.light.habits import Habits, is_trained
from gradviz.capture.light.matching import Match, match
from gradviz.capture.measure import elements, layout, numbers
from gradviz.capture.names import Namer, variables
from gradviz.capture.nonfinite.gradients import GradientWatch
from gradviz.capture.probes.outliers import Use, batches_of
from gradviz.capture.record import Node, Values, Walk
from gradviz.model.findings import Phase
from gradviz.model.operators import Trait
from gradviz.model.records import Leaf, Sample, Sighting, Site, Taint, Value

MAX_VARIABLES = 512
MAX_ELEMENTS = 2**26

Held = list[tuple[str, Tensor]]


@dataclass(eq=False)
class Births:
    """Each method gives a taint whose `sighting` says how much of it was established."""

    _clock: Clock
    _values: Values
    _namer: Namer
    _habits: Habits

    def held(self) -> Held:
        """The program's variables that hold numbers and are not too large to read."""
        found = (each for each in variables.search(self._namer.scopes()) if variables.is_tensor(each.item))
        plain = (each for each in found if type(each.item) is Tensor and each.item.dtype in layout.INEXACT)
        small = ((each.path, each.item) for each in plain if each.item.numel() <= MAX_ELEMENTS)
        held = [*islice(small, MAX_VARIABLES)]
        streams.wait_for_all(tensor for _, tensor in held)
        return held

    def in_forward(self, result: Tensor, site: Site, is_loss: bool) -> tuple[Taint, Match]:
        """For a result that is not finite, while its graph still has the tensors that it saved."""
        walk = Walk(self._clock.time_of, [root := root_of(result)])
        precedents = self._habits.precedents(site if is_loss else None)
        found = match(root, walk, precedents, self._values.leaves, is_loss)
        return self._in_result(result, site, walk, found, self.held()), found

    def _in_result(self, result: Tensor, site: Site, walk: Walk, found: Match, held: Held) -> Taint:
        root = root_of(result)
        evidence = Evidence(walk, found, [*(each for _, each in held if root_of(each)), result])
        sign = evidence.first_sign((root, result.output_nr)) if root else None
        if sign is None:
            return self.unplaced(site, "forward", has_nan=numbers.any_holds_nan([result]))
        bad = None if sign.tensor is None else elements.bad_elements(sign.tensor)
        nodes, are_finite = evidence.suspects(sign.node, bad) if sign.is_result else ([sign.node], False)
        calls, own = found.calls_of(nodes), found.call_of(sign.node)
        is_written = sign.is_result and sign.tensor is not None and bool(api.version(sign.tensor))
        is_whole = bool(nodes) and not sign.may_be_healed and not (is_written and own and not own.op.in_place)
        sighting = Sighting(
            like_step=found.precedent and found.precedent.step,
            suspects=calls,
            is_among_them=is_whole and all(map(found.call_of, nodes)),
            node=type(sign.node).__name__,
            divides_by_zero=sign.tensor is None,
            leaves=self._leaves_at(sign, walk),
            variables=tuple(_spoiled_data(held)),
        )
        is_there = len(calls) == 1 and own is calls[0]
        sighting.had_finite_operands = are_finite and len(calls) == 1 and not sighting.divides_by_zero
        taint = self._taint(site, "forward" if sign.is_result else "input", sighting)
        taint.has_nan = bad.nan > 0 if bad else numbers.any_holds_nan([result])
        taint.bad = bad if is_there or not sighting.had_finite_operands else None
        if is_there and sighting.had_finite_operands and len(nodes) == 1 and bad is not None:
            taint.samples = tuple(_samples(calls[0], evidence.operands(sign.node), bad.index))
        sighting.in_parameter = self._is_weight(sign)
        return taint

    def in_backward(
        self, loss: Tensor, site: Site, spoiled: dict[Leaf, Tensor], walk: Walk, watch: GradientWatch | None
    ) -> tuple[Taint, Match]:
        """For gradients that are not finite though the loss was. The `watch` has seen some nodes run."""
        root = root_of(loss)
        walk.extend([root])
        found = match(root, walk, self._habits.precedents(site), self._values.leaves, is_loss=True)
        like_step, unseen = found.precedent and found.precedent.step, self._values.describe_unseen(site)
        ends = {node for node, tensor in walk.leaves.items() if self._values.leaves.behind(tensor) in spoiled}
        arriving = (
            watch.trace(lambda node: found.call_of(node) or unseen, lambda _: None, None) if watch else {}
        )
        birth = next((taint.trail()[0] for node, taint in arriving.items() if node in ends), None)
        nodes = [node for node in walk.risky if birth and found.call_of(node) is birth.value]
        is_seen = birth and (birth.bad is not None or (watch and any(map(watch.was_given_finite, nodes))))
        if birth is not None and birth.phase == "backward" and birth.exact and is_seen:
            birth.sighting = Sighting(like_step, found.calls_of(nodes), bool(nodes), birth.node)
            birth.sighting.leaves = tuple(spoiled)
            operands = (each.at for each in birth.samples if each.label != "gradient")
            birth.sighting.had_finite_operands = birth.bad is not None and not any(
                map(numbers.is_bad, operands)
            )
            return birth, found
        above, held = _above(ends, walk), self.held()
        # Values that the loss leaves out spoil the gradients all the same, unless there always were such.
        calls = found.calls_of(above)
        is_news = not any(
            source.taint and source.taint.has_nan for call in calls for source in (call, *call.inputs)
        )
        results = (
            [each for _, each in held if root_of(each) in above and numbers.any_holds_nan([each])]
            if is_news
            else []
        )
        if results:
            first = min(results, key=lambda each: self._clock.time_of(root_of(each)))
            return self._in_result(first, site, walk, found, held), found
        unwatched = [node for node in walk.risky if node in above and not (watch and node in watch.sent)]
        users = (node for node in walk.in_running_order() for node, _ in node.next_functions if node in ends)
        nearest = self._values.leaves.leaves_of(walk.leaves[node] for node in users)
        sighting = Sighting(like_step, found.calls_of(unwatched), leaves=tuple(nearest | spoiled))
        if is_news:
            sighting.users, sighting.variables = calls, tuple(_spoiled_data(held))
        taint = self._taint(site, "backward", sighting)
        taint.has_nan = numbers.any_holds_nan([*spoiled.values()])
        return taint, found

    def batches(self, loss: Tensor, site: Site) -> Iterator[Use]:
        """The data that the graph has kept, with the calls of a precedent that take it."""
        walk = Walk(self._clock.time_of, [root := root_of(loss)])
        found = match(root, walk, self._habits.precedents(site), self._values.leaves, is_loss=True)
        evidence = Evidence(walk, found, ())
        for call in found.calls_of(node for node in reversed(walk.in_running_order())):
            sources = [each for each in batches_of(call) if each.dtype in layout.INEXACT]
            if len(sources) == 1 == len(kept := evidence.data_of(call)):
                yield call, sources[0], kept[0]

    def unplaced(self, site: Site, phase: Phase, has_nan: bool, leaves: Iterable[Leaf] = ()) -> Taint:
        """For values that were met with no graph to go by."""
        taint = self._taint(site, phase, Sighting(leaves=tuple(leaves)))
        taint.has_nan = has_nan
        return taint

    def _taint(self, site: Site, phase: Phase, sighting: Sighting) -> Taint:
        call = sighting.suspects[0] if sighting.is_among_them else self._values.describe_unseen(site)
        return Taint(call, phase, self._clock.step, sighting=sighting)

    def _is_weight(self, sign: Sign) -> bool:
        leaf = None if sign.is_result or sign.tensor is None else self._values.leaves.behind(sign.tensor)
        return leaf is not None and is_trained(leaf)

    def _leaves_at(self, sign: Sign, walk: Walk) -> tuple[Leaf, ...]:
        """The parameter that is the sign, or else the last that was used before it."""
        if self._is_weight(sign) and sign.tensor is not None:
            return (self._values.leaves.leaf_of(sign.tensor),)
        below = Walk(self._clock.time_of, [sign.node])
        used = (child for node in below.in_running_order() for child, _ in node.next_functions)
        tensors = (walk.leaves[child] for child in used if child in walk.leaves)
        return tuple(self._values.leaves.leaves_of(islice(tensors, 1)))


def _above(ends: set[Node], walk: Walk) -> set[Node]:
    found = set(ends)
    for node in reversed(walk.in_running_order()):
        if any(child in found for child, _ in node.next_functions):
            found.add(node)
    return found


def _spoiled_data(held: Held) -> Iterator[str]:
    """A mask of -Inf is no sign of anything."""
    data = {name: each for name, each in held if each.is_leaf and api.version(each) is not None}
    for (name, tensor), norm in zip(data.items(), numbers.norms([*data.values()]), strict=True):
        bad = elements.bad_elements(tensor) if numbers.is_bad(norm) else None
        if bad is not None and (bad.nan or bad.first > 0):
            yield name


def _samples(call: Value, operands: list[Tensor | None], index: tuple[int, ...]) -> Iterator[Sample]:
    at = None if call.op.has(Trait.MIXING) else index
    if len(operands) == len(call.inputs) + 1 and call.op.has(Trait.ARITHMETIC):
        sources: tuple[Value | None, ...] = (*call.inputs, None)
    else:
        sources = call.inputs if len(operands) == len(call.inputs) and at is not None else ()
    for source, tensor in zip(sources, operands, strict=False):
        if tensor is not None:
            yield elements.sample("" if source else "constant", source, tensor, at)
        elif source is not None:
            yield Sample("", source, None, None, None, source.shape)
