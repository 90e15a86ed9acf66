"""Every edit that is offered cures its case, and leaves a program that still trains."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradviz.analysis.rewrites.offer import FAILED
from tests.kinds import loops
from tests.kinds.programs import apply, case, cases, declared, run

FAULTY = [each for each in cases() if each.expect["kind"]]


def train(code, folder):
    """Runs a program, and says whether its optimizers moved their parameters, or None if it has none."""
    initial = {}

    def remember(optimizer, *_):
        with torch._C.DisableTorchFunction():
            for group in optimizer.param_groups:
                initial.update({p: p.detach().clone() for p in group["params"] if p not in initial})

    with register_optimizer_step_pre_hook(remember):
        result = run(code, folder)
    moved = any(not p.equal(old) for p, old in initial.items()) and all(p.isfinite().all() for p in initial)
    return result, moved if initial else None


@pytest.mark.parametrize("faulty", FAULTY, ids=lambda each: each.name)
def test_every_fix_cures(faulty, tmp_path):
    offered = run(faulty.code, tmp_path).alarms[0].fixes
    assert FAILED not in [fix.title for fix in offered]
    fixes = [fix for fix in offered if fix.safety != "advice"]
    assert bool(fixes) == (faulty.name not in getattr(declared(faulty.expect["kind"]), "ADVICE_ONLY", ()))
    for fix in fixes:
        assert fix.edits and fix.effect.endswith("."), fix
        result, moved = train(apply(fix, faulty.code), tmp_path)
        assert (result.error, result.alarms) == (None, []), fix
        assert moved is not False


def test_badly_scaled_data_gets_advice_that_shows_the_scale(tmp_path):
    (advice,) = run(case("speech_ctc_loud").code, tmp_path).alarms[0].fixes
    assert (advice.safety, advice.edits) == ("advice", ())
    assert "e+08" in advice.title


def test_carried_state_gets_both_truncation_and_training_across_batches(tmp_path):
    faulty = case("next_word_lstm")
    truncate, across = run(faulty.code, tmp_path).alarms[0].fixes
    assert "retain_graph" not in apply(truncate, faulty.code)
    steps = [run(apply(fix, faulty.code), tmp_path).trace.to_dict()["steps"] for fix in (truncate, across)]
    assert steps == [8, 2]


def test_a_fix_also_repairs_the_fault_that_it_would_uncover(tmp_path):
    faulty = case("audio_next_chunk")
    fixed = apply(run(faulty.code, tmp_path).alarms[0].fixes[0], faulty.code)
    assert "        optimizer.zero_grad()\n        error.backward()\n" in fixed
    assert fixed.count("zero_grad") == 1


def test_moving_a_step_keeps_the_second_loss_out_of_its_gradients(tmp_path):
    faulty = case("gan_curve_generator")
    once = faulty.code.replace("range(5)", "range(1)")
    fixed = apply(run(once, tmp_path).alarms[0].fixes[0], once)
    expected = run(once, tmp_path, traced=False).variables["discriminator"]  # it steps before it fails
    actual = run(fixed, tmp_path, traced=False).variables["discriminator"]
    assert all(torch.equal(a, b) for a, b in zip(expected.parameters(), actual.parameters(), strict=True))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("torch.log(1 + torch.exp(x))", torch.nn.functional.softplus),
        ("x.exp().sum(1).log()", lambda x: x.logsumexp(1)),
        ("(e := x.exp()) / e.sum(dim=1, keepdim=True)", lambda x: x.softmax(1)),
        ("x.softmax(1).log()", lambda x: x.log_softmax(1)),
    ],
)
def test_stable_forms_compute_the_same_function(formula, expected, tmp_path):
    code = (
        "import torch\nx = torch.tensor([[-150.0, 1, 150]], "
        f"requires_grad=True)\ny = {formula}\ny.sum().backward()\n"
    )
    fix = run(code, tmp_path).alarms[0].fixes[0]
    fixed = run(apply(fix, code), tmp_path)
    assert fix.safety == "safe" and fixed.alarms == []
    torch.testing.assert_close(fixed.variables["y"], expected(fixed.variables["x"]))


def test_both_logs_of_a_hand_written_cross_entropy_are_guarded(tmp_path):
    code = (
        "import torch\n"
        "p, y = torch.tensor([-200.0, 200.0], requires_grad=True).sigmoid(), torch.ones(2)\n"
        "(y * torch.log(p + 0) + (1 - y) * torch.log(1 - p)).sum().backward()\n"
    )
    assert run(apply(run(code, tmp_path).alarms[0].fixes[0], code), tmp_path).alarms == []


def test_edits_keep_comments_tabs_and_non_ascii_text(tmp_path):
    code = (
        "import torch\n"
        "w = torch.ones(3, requires_grad=True)\n"
        "def größe(é):\n"
        "\tπ = é.exp()  # größer\n"
        "\tπ += 1  # ← hier\n"
        "\treturn π\n"
        "größe(w).sum().backward()\n"
    )
    fix = run(code, tmp_path).alarms[0].fixes[0]
    assert apply(fix, code) == code.replace("π += 1", "π = π + 1")


@pytest.mark.parametrize(
    ("start", "unpack", "detached"),
    [
        ("None", "state", "state = tuple(part.detach() for part in state)"),
        ("[torch.zeros(2, 3)] * 2", "list(state)", "state = [part.detach() for part in state]"),
    ],
)
def test_carriers_are_detached_in_their_own_form(start, unpack, detached, tmp_path):
    code = f"""import torch
cell = torch.nn.LSTMCell(3, 3)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
state = {start}
for _ in range(3):
    state = cell(torch.randn(2, 3), state)
    state = {unpack}
    optimizer.zero_grad()
    state[0].sum().backward()
    optimizer.step()
"""
    fixed = apply(run(code, tmp_path).alarms[0].fixes[0], code)
    assert fixed == code + f"    {detached}\n"
    assert run(fixed, tmp_path).error is None


def test_a_tensor_computed_once_from_a_trained_parameter_is_first_of_all_recomputed(tmp_path):
    code = loops.START + (
        "log_scale = torch.zeros(1, requires_grad=True)\n"
        "tuner = torch.optim.SGD([log_scale], lr=0.1)\n"
        "scale = log_scale.exp()\n"
        "for _ in range(3):\n"
        "    (scale * model(torch.ones(4))).sum().backward()\n"
        "    optimizer.step()\n"
        "    tuner.step()\n"
    )
    titles = [fix.title.split()[0] for fix in run(code, tmp_path).alarms[0].fixes]
    assert titles == ["Compute", "Detach"]


@pytest.mark.parametrize(
    ("faulty", "fixed"),
    [
        ("optimizer.zero_grad\n{0}\noptimizer.step()", "optimizer.zero_grad()\n{0}\noptimizer.step()"),
        ("optimizer.zero_grad()\n{0}\n{1}", "optimizer.zero_grad()\n{0}\noptimizer.step()\n{1}"),
    ],
)
def test_a_missing_call_goes_where_it_belongs(faulty, fixed, tmp_path):
    parts = "model(x).sum().backward()", "torch.optim.lr_scheduler.StepLR(optimizer, 9).step()"
    code = loops.train(faulty.format(*parts))
    assert apply(run(code, tmp_path).alarms[0].fixes[0], code) == loops.train(fixed.format(*parts))


def test_a_target_computed_once_from_what_is_trained_is_first_of_all_detached(tmp_path):
    code = loops.START + (
        "anchor = model[0].weight.tanh()\n"
        "for _ in range(3):\n"
        "    (model(torch.ones(4)).sum() + (model[0].weight - anchor).square().sum()).backward()\n"
        "    optimizer.step()\n"
    )
    assert run(code, tmp_path).alarms[0].fixes[0].title.startswith("Detach")


REMOVE, DOUBLE = (
    ("Remove the repeated call", "safe"),
    ("Keep the graph for the second backward", "changes-gradients"),
)


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        ("loss.backward()\nloss.backward()", [REMOVE, DOUBLE]),
        ("if step == 3:\n    loss.backward()\nloss.backward()", [REMOVE, DOUBLE]),
        ("(loss / 2).backward()\n(loss / 2).backward()", [REMOVE, DOUBLE]),
        ("loss.backward()\noptimizer.zero_grad()\nloss.backward()", [DOUBLE]),
        ("for _ in range(2):\n    loss.backward()", [DOUBLE]),
    ],
)
def test_a_repeated_backward_is_not_safely_kept(passes, expected, tmp_path):
    code = loops.train(f"loss = model(x).square().mean()\noptimizer.zero_grad()\n{passes}\noptimizer.step()")
    (finding,) = run(code, tmp_path).alarms
    assert [(fix.title, fix.safety) for fix in finding.fixes] == expected
    if REMOVE in expected:
        result, moved = train(apply(finding.fixes[0], code), tmp_path)
        assert (result.error, result.alarms, moved) == (None, [], True)


def test_a_loss_that_is_part_of_the_first_is_no_repeat(tmp_path):
    body = "loss = model(x).square().mean()\n(loss + model(x).sum()).backward()\nloss.backward()"
    (finding,) = run(loops.train(body), tmp_path).alarms
    assert REMOVE[0] not in [fix.title for fix in finding.fixes]
