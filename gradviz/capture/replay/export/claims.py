"""Plans for faults that raise nothing. Each ends in a claim that holds once the fault is mended."""

from collections.abc import Iterator
from dataclasses import replace

from gradviz.capture.replay import births, player
from gradviz.capture.replay.export.plans import Claim, Plan, computed, context, data_of
from gradviz.capture.replay.flow import Flow, size
from gradviz.capture.replay.tape import Op, Slot, Tape, needed
from gradviz.model.findings import Finding
from gradviz.model.operators import Trait

_NO_GRADIENT = Claim(
    "grad is not None",
    "no gradient reaches {1}",
    "(grad,) = torch.autograd.grad({0}.sum(), {1}, allow_unused=True)",
)
_ZERO_GRADIENT = Claim(
    "grad.abs().max() > 1e-4 * upstream.abs().max()",
    "the gradient of {1} is zero",
    "(grad,) = torch.autograd.grad({0}, {1}, upstream)",
)


def for_finding(tape: Tape, alarm: Finding, parameters: list[Slot]) -> Iterator[list[Plan]]:
    """`parameters` are those that the finding names."""
    calls = births.calls_at(tape, alarm.culprit)
    flows = [(call.roots[0], Flow(tape.ops, call.roots[0])) for call in tape.completed()[::-1]]
    if alarm.kind == "graph-cut":
        yield from ([plan] for loss, flow in flows for plan in _of_cut(tape, flow, loss, calls, parameters))
    elif alarm.kind == "zero-gradient":
        yield from ([plan] for _, flow in flows for plan in _of_zeros(tape, flow, calls, parameters))
    elif alarm.kind == "unused-parameter":
        yield from ([_of_unused(tape, loss, each)] for loss, _ in flows[:1] for each in parameters[:1])
    elif alarm.kind == "loss-misuse":
        for op in calls:
            for claim, slots in _expectations(tape, op):
                contexts = {tuple(context(tape, op, most)): None for most in (3, 2)}
                yield [_plan(tape, [*ops], claim, slots) for ops in contexts]


def _plan(tape: Tape, ops: list[Op], claim: Claim, slots: list[Slot]) -> Plan:
    return Plan(ops, data_of(tape, ops), claim=replace(claim, slots=tuple(slots)))


def _of_cut(tape: Tape, flow: Flow, loss: Slot, calls: list[Op], parameters: list[Slot]) -> Iterator[Plan]:
    """The way from the cut to the loss. Values that leave torch have no way on a tape."""
    for cut in (op for op in calls if op in flow.ops and not any(slot.requires_grad for slot in op.made)):
        if cut.roots:
            ops = flow.between(cut.reads[len(cut.roots)], cut.made[0])
            yield _plan(tape, ops, Claim("{0}.requires_grad", "{0} has no graph"), cut.made[:1])
        for seed in (slot for slot in cut.reads if slot.requires_grad and not cut.roots):
            yield _plan(tape, [cut, *(op for op, _ in flow.after(cut))], _NO_GRADIENT, [loss, seed])
    for seed in parameters[:1]:
        if ops := flow.between(seed, loss):
            yield _plan(tape, ops, _NO_GRADIENT, [loss, seed])


def _of_zeros(tape: Tape, flow: Flow, calls: list[Op], parameters: list[Slot]) -> Iterator[Plan]:
    """From an operand that a starved parameter went into, or else from that parameter."""
    for op in [op for op in calls if op in flow.ops][:-3:-1]:
        result = op.made[0]
        upstream = player.gradients(tape, [result]).get(result)
        for parameter in parameters[:1] if upstream is not None and upstream.any() else ():
            way = {parameter, *(slot for each in flow.between(parameter, result) for slot in each.made)}
            for seed in dict.fromkeys([*(slot for slot in op.reads if slot in way), parameter]):
                if (ops := flow.between(seed, result)) and upstream is not None:
                    plan = _plan(tape, ops, _ZERO_GRADIENT, [result, seed])
                    plan.extra = {"upstream": upstream}
                    yield plan


def _of_unused(tape: Tape, loss: Slot, parameter: Slot) -> Plan:
    uses = [op for op in tape.ops if parameter in op.reads and op.grad and not op.roots and not op.error]
    plan = _plan(tape, computed(needed(tape.ops, [loss], uses[:1])), _NO_GRADIENT, [loss, parameter])
    if parameter.copy is not None:
        plan.data.setdefault(parameter, parameter.copy)
    return plan


def _expectations(tape: Tape, op: Op) -> Iterator[tuple[Claim, list[Slot]]]:
    """What a loss expects of its operands. The first that does not hold is exported."""
    if len(op.reads) < 2:
        return
    operator, (given, target) = op.operator, op.reads[:2]
    pair, maker = [given, target], next((each for each in tape.ops if given in each.made), None)
    if operator.is_loss and target.requires_grad and not given.requires_grad:
        yield Claim("{0}.requires_grad", "the prediction, {1}, is in the target's place"), pair
    if size(given) == size(target) and not operator.has(Trait.CLASS_LOSS, Trait.ALIGNING_LOSS):
        yield Claim("{0}.shape == {1}.shape", "{0} and {1} broadcast against each other"), pair
    if operator.has(Trait.CLASS_LOSS) and size(target) > 1:
        yield Claim("{0}.ndim > 1", "the samples in {0} are taken for classes"), pair
    axis = 1 if operator.has(Trait.CLASS_LOSS) else -1
    logs = f"{{0}}.logsumexp({axis}).abs().max() < 0.02"
    if operator.has(Trait.TAKES_LOG_PROBABILITIES):
        yield Claim(logs, f"{{0}} holds no log-probabilities over axis {axis}"), pair
    if operator.has(Trait.DIVERGENCE) and op.kwargs.get("log_target"):
        yield Claim(logs, "{0} holds no log-probabilities"), [target]
    elif operator.has(Trait.DIVERGENCE):
        yield Claim("({0} >= 0).all()", "{0} holds no probabilities"), [target]
    if operator.has(Trait.BINARY_LOSS):
        yield Claim("(({0} >= 0) & ({0} <= 1)).all()", "{0} lies outside of 0 and 1"), [target]
    while maker and maker.operator.view and maker.reads:
        maker = next((each for each in tape.ops if maker.reads[0] in each.made), None)
    if operator.has(Trait.TAKES_SCORES) and maker and maker.operator.has(Trait.SIGMOID, Trait.PLAIN_SOFTMAX):
        yield Claim("(({0} < 0) | ({0} > 1)).any()", "{0} holds probabilities, not raw scores"), pair
