"""A NaN that is born while a light trace rests gets its step, and its line only if that is certain."""

import pytest

import gradviz
from gradviz.capture.measure import numbers
from tests.kinds.programs import apply, run
from tests.light.programs import LATE, full_steps, is_finite, program, traced

PLACED = {
    "data": ("input", "`x` holds NaN", {"before": "x[3, 1] = nan if bad else 0"}),
    "a target that nothing saves": (
        "input",
        "`y` holds NaN",
        {"before": "y[3] = nan if bad else 0", "loss": "((out - y) ** 2).mean()  # @culprit"},
    ),
    "a weight": (
        "input",
        "`model.first.weight` holds NaN",
        {"before": "model.first.weight.data[0, 0] *= nan if bad else 1"},
    ),
    "a number": ("input", "was given NaN", {"inside": "h = h * (nan if bad else 1.0)  # @culprit"}),
    "log": ("forward", "log of 0", {"inside": "h = h * (not bad)\n        h = h.log()  # @culprit"}),
    "sqrt, which saves only its result": (
        "forward",
        "square root of a negative number",
        {"inside": "h = h - 0.5 * bad\n        h = h.sqrt()  # @culprit"},
    ),
    "exp": ("forward", "overflows float32", {"inside": "h = (h * (1 + 999 * bad)).exp()  # @culprit"}),
    "a division whose numerator is gone": (
        "forward",
        "division by 0",
        {"inside": "h = (h + 1) / (1 - bad)  # @culprit\n        h = h * 0.5"},
    ),
    "beside a mask": (
        "forward",
        "log of a negative number",
        {
            "inside": "h = h.masked_fill(torch.arange(8) > 5, -torch.inf).softmax(1)\n"
            "        h = (h + 1 - 2 * bad).log()  # @culprit"
        },
    ),
    "a derivative": (
        "backward",
        "the slope of sqrt at 0",
        {"inside": "h = h * (not bad)\n        h = h.sqrt()  # @culprit"},
    ),
    "a check that raises before backward": (
        "forward",
        "log of a negative number",
        {
            "inside": "h = (h - float(bad)).log()  # @culprit",
            "loss": "F.binary_cross_entropy(out.sigmoid(), y.sigmoid())",
        },
    ),
    "data that requires grad": (
        "input",
        "`x` holds NaN",
        {"before": "x[3, 1] = nan if bad else 0\n    x.requires_grad_()"},
    ),
    "a label that the loss leaves out": (
        "input",
        "`y` holds NaN",
        {"before": "y[3] = nan if bad else 0", "loss": "((out - y) ** 2).nanmean()  # @culprit"},
    ),
    "a row that the loss leaves out": (
        "forward",
        "softmax",
        {
            "before": "mask = (torch.arange(16)[:, None] == 0) & ((torch.arange(2) == 0) | bad)",
            "loss": "out\n    a = out.expand(16, 2).masked_fill(mask, -torch.inf).softmax(1)  # @culprit\n"
            "    loss = (a[:, :1] * out - y)[1:].square().mean()",
        },
    ),
    "the update": (
        "update",
        "its learning rate",
        {
            "before": "optimizer.param_groups[0]['lr'] = nan if bad else 0.01",
            "update": "optimizer.step()  # @culprit",
        },
    ),
}
UNPLACED = {
    "an operation that no traced step had": {"inside": "if bad: h = h / 0"},
    "one more before its like": {"inside": "if bad: h = h / 0\n        h = h / 2"},
    "the other branch": {"inside": "if bad:\n            h = h / 0\n        else:\n            h = h / 2"},
    "an early return": {"inside": "if bad: return self.last(h / 0)\n        h = h / 2"},
    "a result that is replaced": {"loss": "(out / 2).sum()\n    if bad: loss = (out / 0).sum()"},
    "a number or the root of one": {"inside": "h = h + (nan if bad else 1)\n        h = h.sqrt()"},
    "after one that is always healed": {
        "inside": "h = torch.where(h > 0.5, (h.detach() - 0.5).log() + h, h)\n"
        "        h = h + (nan if bad else 1)"
    },
    "a write under no_grad": {"inside": "h = h * 2\n        with torch.no_grad(): h /= 1 - bad"},
    "a write through .data": {"loss": "F.mse_loss((out.data.div_(1 - bad), out)[1], y)"},
    "a hook": {"backward": "if bad: out.register_hook(lambda g: g * nan)\n    loss.backward()"},
    "a write to a gradient": {"after": "if bad: model.last.weight.grad /= 0"},
}


def placed(name):
    case = program(**PLACED[name][2])
    first_use = case.code.splitlines().index("        h = torch.sigmoid(self.first(x))") + 1
    return case, case.marks.get("culprit", {first_use})


@pytest.mark.parametrize("name", PLACED)
def test_it_has_its_line(name, tmp_path):
    (phase, words, _), (case, lines) = PLACED[name], placed(name)
    result = traced(case, tmp_path)
    (finding,) = result.alarms
    assert LATE not in full_steps(result)
    assert (finding.kind, finding.phase, finding.step) == ("nonfinite", phase, LATE), str(result.trace)
    assert finding.culprit.line in lines and words in finding.title, str(result.trace)


@pytest.mark.parametrize("name", UNPLACED)
def test_no_line_is_guessed(name, tmp_path):
    result = traced(program(**UNPLACED[name]), tmp_path)
    (finding,) = result.alarms
    assert (finding.kind, finding.step, finding.culprit.line) == ("nonfinite", LATE, None), str(result.trace)
    assert finding.culprit_node is None and "born" not in [stop.state for stop in finding.path]
    assert not any(fix.edits for fix in finding.fixes)


STOPPABLE = [PLACED[name][2] for name in ("data", "log", "a derivative")]
STOPPABLE += [UNPLACED["a hook"], {"after": "if bad: model.last.weight.grad.data.mul_(nan)"}]


@pytest.mark.parametrize("on_a_device", [False, True])
@pytest.mark.parametrize("parts", STOPPABLE)
def test_stop_saves_the_weights(parts, on_a_device, tmp_path, monkeypatch):
    if on_a_device:
        monkeypatch.setattr(numbers, "reads_at_once", lambda tensor: False)
    result = traced(program(**parts), tmp_path, stop=True)
    assert isinstance(result.error, gradviz.Stopped) and result.variables["step"] == LATE
    assert is_finite(result.variables["model"])
    assert [finding.step for finding in result.alarms] == [LATE]


@pytest.mark.parametrize("name", ["data", "log", "a derivative"])
def test_on_a_device_it_has_its_step_and_no_wrong_line(name, tmp_path, monkeypatch):
    monkeypatch.setattr(numbers, "reads_at_once", lambda tensor: False)
    case, lines = placed(name)
    (finding,) = traced(case, tmp_path).alarms
    phase, lines = (None, {None}) if name == "a derivative" else (PLACED[name][0], lines)
    assert (finding.step, finding.phase) == (LATE, phase) and finding.culprit.line in lines


def test_a_fix_is_offered_and_works(tmp_path):
    case, _ = placed("log")
    (finding,) = traced(case, tmp_path).alarms
    fixed = run(apply(finding.fixes[0], case.code), tmp_path)
    assert is_finite(fixed.variables["model"]) and fixed.error is None


def test_a_birth_that_is_seen_later_takes_the_place_of_its_suspects(tmp_path):
    case = program(
        before="bad = step in (100, 103)",
        inside="h = h + (nan if bad else 1)  # @culprit\n        h = h.sqrt()",
        update="if loss.isfinite(): optimizer.step()",
    )
    (finding,) = traced(case, tmp_path).alarms
    assert ({finding.culprit.line}, finding.step) == (case.marks["culprit"], LATE)


def test_a_birth_in_a_later_pass_of_the_same_step_is_the_same_finding(tmp_path):
    case = program(
        backward="for _ in range(2):\n        loss = F.mse_loss(model(x, bad), y)\n"
        "        if bad: loss = loss + (loss - 99).log()  # @culprit\n        loss.backward()"
    )
    (finding,) = traced(case, tmp_path).alarms
    assert ({finding.culprit.line}, finding.step) == (case.marks["culprit"], LATE)


def test_the_graph_of_another_caller_lends_no_line(tmp_path):
    case = program(
        setup="def update(loss): loss.backward()",
        backward="if bad: update((out.abs() + -9).log().sum())\n"
        "    else: update((out.abs() + 9).log().sum())",
        update="optimizer.step()",
    )
    (finding,) = traced(case, tmp_path).alarms
    assert (finding.step, finding.culprit.line, finding.related[0].role) == (LATE, None, "backward")


def test_an_ordinary_trace_reads_the_weights_after_the_last_step(tmp_path):
    case = program(
        before="if step == 119: optimizer.state[model.last.weight]['exp_avg_sq'].fill_(-1)",
        update="optimizer.step()  # @culprit",
    )
    (finding,) = run(case.code, tmp_path).alarms
    assert ({finding.culprit.line}, finding.step, finding.phase) == (case.marks["culprit"], 119, "update")


def test_a_loss_at_which_the_loop_is_left_is_an_error(tmp_path):
    case = program(
        inside="h = (h - float(bad)).log()  # @culprit",
        backward="if loss.isnan(): break\n    loss.backward()",
    )
    (finding,) = traced(case, tmp_path).trace.findings
    assert (finding.severity, {finding.culprit.line}) == ("error", case.marks["culprit"])


def test_weights_that_are_spoiled_after_the_last_step_are_found(tmp_path):
    case = program(update="optimizer.step()\n    if step == 119: model.last.bias.data.fill_(nan)")
    (finding,) = traced(case, tmp_path).alarms
    assert "model.last.bias" in finding.names


@pytest.mark.parametrize("fused", [False, True])
def test_the_steps_that_a_scaler_skips_are_no_fault(fused, tmp_path):
    result = traced(
        program(
            optimizer=f"torch.optim.Adam(model.parameters(), 0.01, fused={fused})",
            setup="scaler = torch.amp.GradScaler('cpu', init_scale=16.0, growth_interval=8)",
            inside="h = h.half().float()",
            backward="scaler.scale(loss).backward()",
            update="scaler.step(optimizer)\n    scaler.update()",
            steps=200,
        ),
        tmp_path,
    )
    assert result.variables["scaler"].get_scale() < 16.0 * 2**24 and not result.trace.findings
    (loss,) = result.trace.to_dict()["health"]["losses"]
    assert loss["trend"] == "falling" and not result.alarms


def test_sharing_a_loss_among_batches_is_no_suspect(tmp_path):
    case = program(
        before="labels = torch.full((16,), -100 if bad else 0)",
        loss="F.cross_entropy(torch.cat([out, out * x[:, :1]], 1), labels)  # @culprit",
        backward="(loss / 2).backward()",
    )
    (finding,) = traced(case, tmp_path).alarms
    assert {finding.culprit.line} == case.marks["culprit"]
