"""The lines that end an exported program, and raise if the fault is there."""

from gradviz.capture.replay.export.calls import INDENT, Speller
from gradviz.capture.replay.export.plans import Plan, settings_of
from gradviz.capture.replay.tape import Stepped, Trial

FAILURE = "AssertionError: reproduced: "


def needs_graph(plan: Plan) -> bool:
    if plan.birth is not None:
        return plan.birth.given is not None
    return plan.trial is None or plan.trial.axis is None


def around(plan: Plan, speller: Speller, statements: list[str], extra: list[str]) -> tuple[list[str], str]:
    """The statements with their check, and the variable that is checked."""
    if plan.error is not None:
        return statements, ""
    if plan.update is not None:
        return _update(plan.update, speller, dict(zip(plan.extra, extra, strict=True)))
    if plan.trial is not None:
        return _trial(plan.trial, speller, statements, extra), ""
    if (claim := plan.claim) is not None:
        names = list(map(speller.variable, claim.slots))
        lines = filter(None, (claim.before, _assert(claim.condition, claim.message)))
        return [*statements, "", *(line.format(*names) for line in lines)], ""
    if plan.birth is None:
        leaves = speller.value([slot for slot in plan.data if slot.requires_grad])
        finite = f"all(each.grad is None or each.grad.isfinite().all() for each in {leaves})"
        return [*statements, "", _assert(finite, "a gradient is not finite")], ""
    name, birth = speller.variable(plan.birth.slot), plan.birth
    if birth.given is None:
        check = f"not {name}.isnan().any()" if birth.is_nan else f"{name}.isfinite().all()"
        return [
            *statements,
            "",
            _assert(check, f"{name} {'has NaN' if birth.is_nan else 'is not finite'}"),
        ], name
    back = f"(grad,) = torch.autograd.grad({speller.value([*birth.given])}, {name}, [{', '.join(extra)}])"
    return [
        *statements,
        "",
        back,
        _assert("grad.isfinite().all()", f"the gradient of {name} is not finite"),
    ], "grad"


def _assert(condition: str, message: str) -> str:
    return f'assert {condition}, "reproduced: {message}"'


def _update(update: Stepped, speller: Speller, extra: dict[str, str]) -> tuple[list[str], str]:
    name, gradient = speller.variable(update.parameter), extra["gradient"]
    settings = "".join(f", {key}={speller.value(each)}" for key, each in settings_of(update).items())
    state = ", ".join(
        f"{key!r}: {extra.get(key) or speller.value(each)}" for key, each in update.state.items()
    )
    lines = [
        f"{name}.grad = {gradient}",
        f"optimizer = torch.optim.{update.kind.__name__}([{name}]{settings})",
        *([f"optimizer.state[{name}] = {{{state}}}"] if state else []),
        "optimizer.step()",
        "",
        _assert(f"{name}.isfinite().all()", f"the step made {name} non-finite"),
    ]
    return lines, name


def _trial(trial: Trial, speller: Speller, statements: list[str], extra: list[str]) -> list[str]:
    x, results = speller.variable(trial.seed), [speller.variable(slot) for slot in trial.results]
    weighted = " + ".join(f"({each} * {by}).sum()" for each, by in zip(results, extra, strict=False))
    if trial.hook or any(op.writes for op in trial.ops):  # each run is to begin with the same
        statements = [f"{x} = {x}.clone()", *(speller.hook(trial.hook) if trial.hook else ()), *statements]
    body = [f"def run({x}):", *(line and INDENT + line for line in statements)]
    body += [
        f"{INDENT}return {weighted or results[0]}",
        "",
        "torch.manual_seed(0)",
        f"noise = torch.randn_like({x})",
    ]
    if trial.axis is None:
        return [
            *body,
            f"claimed = (torch.autograd.grad(run({x}), {x}, materialize_grads=True)[0] * noise).sum()",
            f"measured = (run({x} + 1e-6 * noise) - run({x} - 1e-6 * noise)) / 2e-6",
            _assert("torch.isclose(claimed, measured, 1e-2, 0)", "the gradient is not the derivative"),
        ]
    before = ":, " * trial.axis
    if trial.result_axis is None:
        return [
            *body,
            "one = torch.zeros_like(noise)",
            f"one[{before}{trial.index}] = 1  # a single sample",
            f"both = (run({x} + noise * one) != run({x})) & (run({x} + noise * (1 - one)) != run({x}))",
            _assert("not both.any()", "results depend both on one sample and on the others"),
        ]
    early = f"[{':, ' * trial.result_axis}:{trial.index}]"
    return [
        *body,
        f"noise[{before}:{trial.index}] = 0  # only later positions change",
        _assert(f"torch.allclose(run({x} + noise){early}, run({x}){early})", "earlier positions changed"),
    ]
