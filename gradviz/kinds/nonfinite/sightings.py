"""Judges and words NaN or Inf that was born while a light trace rested. A line is never guessed."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from msgspec import UNSET

from gradviz.analysis import naming, words
from gradviz.analysis.drawing import Drawing
from gradviz.kinds.base import Rule
from gradviz.kinds.nonfinite import origins, paths, wording
from gradviz.kinds.nonfinite.births import Birth
from gradviz.kinds.nonfinite.growth import Growth
from gradviz.kinds.nonfinite.origins import Origin
from gradviz.model.facts import Damage
from gradviz.model.findings import Finding, Phase
from gradviz.model.operators import Trait
from gradviz.model.places import Place
from gradviz.model.records import Sighting, Taint, Value
from gradviz.operators import stem
from gradviz.source import branches, places
from gradviz.source.syntax import Span, location

MAX_SUSPECTS = 8
_WRITTEN = (
    "unless your code writes to it or loads it, the last update did this: look at the optimizer's state"
)
_AGAIN = "to see where they come from, run this step under an ordinary trace, as from the last checkpoint"
_STATISTICS = (
    "a batch with NaN spoils running statistics even if its loss is skipped: test the inputs instead"
)


class Unplaced(NamedTuple):
    """The cause of a finding with no line, or with only that which first used bad input."""

    suspects: frozenset[Hashable]
    phase: Phase
    node: str | None

    def covers(self, cause: Hashable) -> bool:
        return isinstance(cause, tuple) and len(cause) == 2 and cause[0] in self.suspects

    def is_like(self, birth: Birth) -> bool:
        """Whether a birth that was seen leads to the same input, or has the same phase or node."""
        if self.phase == "input":
            return any(location(each.value.site) in self.suspects for each in birth.trail)
        is_same_node = bool(self.node) and stem(self.node or "") == stem(birth.call.op.name)
        return not self.suspects and (is_same_node or self.phase == birth.phase == "update")


class Verdict(NamedTuple):
    """`call` is on the line that was established, if one was, and was given the bad `data`, if it was.

    The birth `may_be_elsewhere` than the suspects if the code has branches that can make the same graph.
    """

    stop: Taint
    sighting: Sighting
    phase: Phase
    call: Value | None
    data: str | None
    may_be_elsewhere: bool

    @property
    def is_explained(self) -> bool:
        """Whether as much is known as of a call that was recorded."""
        return self.call is not None and self.sighting.had_finite_operands

    @property
    def cause(self) -> Hashable:
        return self.call and location(self.call.site), self.phase

    @property
    def unplaced(self) -> Unplaced:
        lines = frozenset(
            location(each.site) for each in ([self.call] if self.call else self.sighting.suspects)
        )
        return Unplaced(lines, self.phase, self.sighting.node)


def judge(birth: Birth, damage: Damage) -> Verdict | None:
    """None for a birth that was seen."""
    stop = birth.trail[0]
    if (sighting := stop.sighting) is None:
        return None
    suspects, phase, data = sighting.suspects, stop.phase, None
    is_among_them, users = sighting.is_among_them, sighting.users if phase == "backward" else suspects
    named = [(call, text) for call in users for text in _data_of(call) if text in sighting.variables]
    if named and not sighting.in_parameter:
        call, data = min(named, key=lambda each: each[0].serial)
        suspects, phase, is_among_them = (call,), "input", is_among_them or bool(sighting.users)
    elif phase == "input" and len(suspects) == 1 and not sighting.in_parameter:
        texts = [*_data_of(suspects[0])]
        data = texts[0] if len(texts) == 1 and not texts[0].endswith(")") else None
    backward = damage.backward.site if damage.backward else damage.site
    lines = {(place.file, place.cell, place.line) for place in map(naming.place_of, suspects)}
    may_be_elsewhere = any(branches.has_alternative(each.site, backward) for each in suspects[:MAX_SUSPECTS])
    is_sure = is_among_them and len(lines) == 1 and not may_be_elsewhere
    return Verdict(stop, sighting, phase, suspects[0] if is_sure else None, data, may_be_elsewhere)


def _data_of(call: Value) -> Iterator[str]:
    for source in call.inputs:
        is_data = not source.leaf.is_parameter if source.leaf else not source.requires_grad
        if is_data and "float" in str(source.dtype):
            yield naming.operand_text(call, source)


def how_known(verdict: Verdict) -> str:
    lead, sighting = f"step {verdict.stop.step} was not traced in full", verdict.sighting
    if (like := sighting.like_step) is not None:
        return f"{lead}; its graph is the same as that of step {like}, which gives the lines and the picture"
    return f"{lead}, and none that was had the same graph" if sighting.node else lead


def describe_guard(rule: Rule, guard: Span, step: int) -> Finding:
    return rule.finding(
        "note",
        f"training may have stopped at {words.code(guard.text)}, in step {step}",
        places.of_span(guard),
        label="a light trace does not see what this tested",
        step=step,
        notes=["a loss was computed after the last backward; an evaluation without `no_grad` looks the same"],
        help=["run this step under an ordinary trace, as from the last checkpoint"],
    )


def describe(rule: Rule, verdict: Verdict, damage: Damage, growth: Growth | None) -> Finding:
    stop, sighting, phase, call, data, _ = verdict
    suspects, is_input = sighting.suspects[:MAX_SUSPECTS], phase == "input"
    culprit = call or Place(module=_layer(verdict))
    label = "first used here" if is_input else "the values stop being finite here"
    role = "may be their first use" if is_input else "may be where they begin"
    others = () if call else (naming.mention(each, "suspect", role) for each in suspects)
    result = naming.name_of(call) if call and not is_input else None
    grown = wording.of_growth(growth, damage) if growth else ()
    is_found_late = damage.to == "buffer" and not sighting.node
    is_clear = call is not None and sighting.divides_by_zero
    drawing = Drawing(damage.backward if sighting.like_step is not None else None, suspects)
    ends = damage.backward.roots if damage.backward and sighting.like_step is not None else ()
    return rule.finding(
        "note" if damage.is_harmless else "error",
        _of_statistics(damage) if is_found_late else _title(verdict),
        culprit,
        label=label if call else "no line could be established",
        phase=None if _may_be_left_out(verdict) else phase,
        step=stop.step,
        names=[data, *sighting.variables, result, *naming.one_per_layer(naming.leaf_names(sighting.leaves))],
        related=[*others, wording.harm(damage, naming.place_of(culprit))],
        notes=[*_notes(verdict, damage), *grown, None if is_found_late else how_known(verdict)],
        help=[_STATISTICS]
        if is_found_late
        else [origins.RESCALE if growth else _advice(verdict), None if is_clear else _AGAIN],
        may_be_received=_may_be_received(verdict) or UNSET,
        path=paths.of_suspects(suspects, stop.step, phase, damage, drawing),
        **drawing.showing([call] if call else (), [*(call.inputs[:2] if call else ()), *suspects, *ends]),
    )


def _may_be_received(verdict: Verdict) -> bool:
    """In the forward pass, ranks exchange tensors that have a graph through custom Functions."""
    if verdict.phase == "forward":
        return any(each.op.has(Trait.CUSTOM) for each in verdict.sighting.suspects)
    return verdict.stop.bad is None


def _may_be_left_out(verdict: Verdict) -> bool:
    """NaN in the forward pass that the loss leaves out cannot be told from a derivative's."""
    return verdict.phase == "backward" and verdict.sighting.node is None and verdict.stop.has_nan


def _layer(verdict: Verdict) -> str | None:
    """The layer of all the suspects, or else that of the parameter which is nearest."""
    sighting = verdict.sighting
    layers = {naming.module_of(each) for each in sighting.suspects}
    if sighting.is_among_them and len(layers) == 1:
        return layers.pop()
    module = sighting.leaves[0].module if sighting.in_parameter and sighting.leaves else None
    return module and module.name


def _of_statistics(damage: Damage) -> str:
    return (
        f"NaN got into {words.listed_code(damage.names, 2)} while the trace rested, before step {damage.step}"
    )


def _title(verdict: Verdict) -> str:
    stop, sighting, phase, call, data, _ = verdict
    what, when = "NaN" if stop.has_nan else "Inf", f"in step {stop.step}"
    nearest = naming.leaf_names(sighting.leaves[:1])
    parameter = words.code(nearest[0]) if nearest else "a parameter"
    if sighting.in_parameter:
        return f"{parameter} holds {what} {when}"
    if phase == "input":
        if data is None and call is not None:
            return f"{_call(call)} was given {what} {when}"
        return f"{words.code(data) if data else 'data that has no graph'} holds {what} {when}"
    if phase == "update":
        return f"the gradient of {parameter} became {what} {when}, outside any backward pass that adds to it"
    if phase == "forward":
        return _of_forward(verdict, what, when)
    if sighting.node is None:
        return f"the gradient became {what} {when}, between the loss and {parameter}"
    maker = f"the derivative of {_call(call)}" if call else words.code(sighting.node)
    return f"{maker} made {what} {when}"


def _of_forward(verdict: Verdict, what: str, when: str) -> str:
    sighting, call = verdict.sighting, verdict.call
    if call is not None and len(sighting.suspects) == 1:
        why = "NaN or Inf: division by 0" if sighting.divides_by_zero else f"{what} {when}"
        return f"{_call(call)} gave {why}"
    if sighting.is_among_them and not verdict.may_be_elsewhere:
        calls = [*dict.fromkeys(map(_call, sighting.suspects))]
        many = f"one of {len(calls)} calls from {calls[0]} to {calls[-1]}"
        return f"{what} was born {when}, in {' or '.join(calls) if len(calls) < 3 else many}"
    layers = (leaf.module.name if leaf.module else leaf.name for leaf in sighting.leaves)
    after = next((f", in or after {words.code(name)}" for name in layers if name), "")
    return f"{what} was born in the forward pass of step {verdict.stop.step}{after}"


def _call(call: Value) -> str:
    return naming.operation(call) if naming.in_library_module(call) else naming.quoted(call)


def _notes(verdict: Verdict, damage: Damage) -> Iterator[str]:
    stop, sighting = verdict.stop, verdict.sighting
    if (bad := stop.bad) is not None and bad.size > 1:
        yield f"where first seen: {wording.counted(bad)}"
    if sighting.node and sighting.like_step is None and stop.phase == "forward":
        yield f"they were first seen at the node {words.code(sighting.node)}"
    if shown := [name for name in sighting.variables if name != verdict.data][:4]:
        yield f"{words.listed_code(shown)} {words.agreeing(shown, 'is', 'are')} not finite"
    if _may_be_left_out(verdict):
        yield "the loss was finite: a derivative or a hook made them, or the loss left out earlier ones"
    if verdict.may_be_elsewhere:
        yield "another branch of the code may have made the same graph, so the line is not certain"
    yield from wording.of_end(damage)


def _advice(verdict: Verdict) -> str | None:
    if verdict.sighting.in_parameter:
        is_update = verdict.phase == "update"
        return Origin.UPDATE.advice if is_update else _WRITTEN
    if verdict.sighting.divides_by_zero:
        return Origin.BY_ZERO.advice
    is_number = verdict.call is not None and verdict.data is None and verdict.call.op.has(Trait.ARITHMETIC)
    return Origin.DATA.advice if verdict.phase == "input" and not is_number else None
