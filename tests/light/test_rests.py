"""When a light trace takes the mode out and puts it back, and what it still knows."""

import gc
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode

import gradviz
from tests.capture.programs import installed, train, without_short_paths
from tests.kinds.programs import assert_diagnosed, cases, run
from tests.light.programs import LATE, full_steps, program, traced

FIRST = [0, 1, 2, 3]


def test_healthy_training_is_left_alone_after_its_first_steps(tmp_path):
    result = traced(program(steps=1100), tmp_path)
    assert full_steps(result) == [*FIRST, 1025, 1026, 1027]
    data = result.trace.to_dict()
    assert (data["steps"], data["backward_calls"], data["unseen_backward_calls"]) == (1100, 1100, 0)
    assert not data["findings"] and "7 of 1,100 steps in full" in data["blind_spots"][0]


def test_the_losses_and_the_gradients_are_those_of_an_ordinary_trace(tmp_path):
    case = program(
        backward="(loss / 2).backward()",
        update="if step % 2: optimizer.step()",
        clear="if not step % 2: optimizer.zero_grad()",
    )
    light, ordinary = traced(case, tmp_path).trace.to_dict(), run(case.code, tmp_path).trace.to_dict()
    assert light["health"]["losses"] == ordinary["health"]["losses"]
    assert light["history"]["objectives"] == ordinary["history"]["objectives"]
    assert light["graph"] == ordinary["graph"]
    norms = [
        dict(zip(each["history"]["steps"], each["history"]["layers"][0]["gradient_norm"], strict=True))
        for each in (light, ordinary)
    ]
    assert norms[0][49] == norms[1][49]


def test_a_flat_loss_earns_an_occasional_look(tmp_path):
    case = program(
        before="x, y = torch.ones(16, 4), torch.ones(16, 1)",
        steps=600,
        optimizer="torch.optim.SGD(model.parameters(), 1e-7)",
    )
    assert [step for step in full_steps(traced(case, tmp_path)) if step > 40] == [65, 66, 67, 257, 258, 259]


@pytest.mark.parametrize(
    "parts",
    [
        {"before": "y = y * (100 if bad else 1)"},
        {"before": "if bad: model.first.requires_grad_(False)"},
        {"setup": "model.first.requires_grad_(False)", "before": "if bad: model.first.requires_grad_(True)"},
        {"inside": "if step >= 100: h = h.detach()", "clear": "optimizer.zero_grad(set_to_none=False)"},
        {"before": "if bad: x[0, 0] = nan", "update": "if not bad: optimizer.step()"},
    ],
    ids=["a spike", "freezing", "thawing", "a cut under zeroed gradients", "a NaN"],
)
def test_trouble_brings_full_detail_back_for_a_while(parts, tmp_path):
    later = [step for step in full_steps(traced(program(**parts, steps=200), tmp_path)) if step > 70]
    assert later[:8] == [*range(LATE + 1, LATE + 9)] and later[-1] < 150


def test_alarms_that_never_end_are_answered_ever_more_rarely(tmp_path):
    case = program(
        before="y = y * (30 if step % 60 == 59 else 1)\n    model.first.requires_grad_(step % 70 > 0)",
        steps=1000,
    )
    assert len(full_steps(traced(case, tmp_path))) < 120


LATE_FAULTS = {
    "stale-gradient": {
        "clear": "if step < 100: optimizer.zero_grad()",
        "update": "optimizer.step()  # @culprit",
    },
    "not-updated": {"update": "if step < 100: optimizer.step()  # @culprit", "steps": 160},
    "inplace-modified": {"inside": "if bad: h += 1  # @culprit"},
    "wrong-mode": {
        "setup": "model.drop = nn.Dropout(0.1)",
        "inside": "h = self.drop(h)",
        "before": "if bad:\n        model.eval()  # @culprit\n        with torch.no_grad(): model(x, bad)",
    },
    "diverging": {
        "optimizer": "torch.optim.SGD(model.parameters(), 0.05)",
        "before": "y[5] += 1e6 * bad",
        "loss": "F.mse_loss(out, y)  # @culprit",
    },
}


@pytest.mark.parametrize("kind", LATE_FAULTS)
def test_a_fault_that_begins_at_rest_is_found(kind, tmp_path):
    case = program(**LATE_FAULTS[kind])
    case.expect["kind"] = kind
    assert_diagnosed(case, traced(case, tmp_path))


@pytest.mark.parametrize(
    "case", [each for each in cases() if not each.expect["kind"]], ids=lambda case: case.name
)
def test_it_is_silent_on_healthy_programs(case, tmp_path):
    assert_diagnosed(case, run(case.code, tmp_path, light=True))


@pytest.mark.parametrize(
    "parts",
    [
        {"clear": "model.zero_grad()"},
        {"after": "nn.utils.clip_grad_norm_(model.parameters(), 0.1)"},
        {"inside": "h = checkpoint(lambda h: h * self.first.bias.sigmoid(), h, use_reentrant=True)"},
        {"backward": "pass", "update": "optimizer.step(lambda: loss.backward())"},
    ],
    ids=["the model clears", "clipping", "a reentrant checkpoint", "a closure"],
)
def test_ordinary_ways_to_train_do_not_wake_it(parts, tmp_path):
    result = traced(program(**parts), tmp_path)
    assert full_steps(result) == FIRST and not result.trace.findings and not result.alarms


def test_an_optimizer_that_takes_over_at_rest_finds_no_stale_gradients(tmp_path):
    case = program(
        setup="other = torch.optim.SGD(model.parameters(), 0.01)",
        update="(optimizer if step < 100 else other).step()",
    )
    assert not traced(case, tmp_path).alarms


def test_it_does_not_rest_while_the_steps_apply_nothing(tmp_path):
    case = program(after="if step >= 100: optimizer.zero_grad()  # @culprit", steps=200)
    case.expect["kind"] = "not-updated"
    assert_diagnosed(case, traced(case, tmp_path))


def test_it_rests_only_between_the_steps_of_several_optimizers(tmp_path):
    case = program(
        setup="critic = nn.Linear(1, 1)\nother = torch.optim.SGD(critic.parameters(), 0.01)",
        backward="critic.zero_grad()\n    (critic(out.detach()) - 1).square().mean().backward()\n"
        "    other.step()\n    loss = F.mse_loss(out, y) + 0.01 * critic(out).square().mean()\n"
        "    loss.backward()",
    )
    light, ordinary = traced(case, tmp_path), run(case.code, tmp_path)
    assert len(full_steps(light)) < 16 and not light.alarms
    assert light.trace.to_dict()["health"]["losses"] == ordinary.trace.to_dict()["health"]["losses"]
    assert light.trace.to_dict()["steps"] == 120


def test_updates_by_hand_are_traced_throughout(tmp_path):
    case = program(
        optimizer="None",
        clear="model.zero_grad()",
        update="for p in model.parameters(): p.data -= 0.01 * p.grad",
    )
    result = traced(case, tmp_path)
    assert len(full_steps(result)) == 120 and not result.trace.to_dict()["blind_spots"]


class Counting(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("other", [Counting, lambda: torch.device("cpu")], ids=["a mode", "a default device"])
@pytest.mark.parametrize("is_outside", [False, True])
def test_other_modes_keep_their_places(other, is_outside):
    weight, before = torch.ones(2, requires_grad=True), installed()
    optimizer = torch.optim.SGD([weight], lr=1e-3)

    def steps():
        for step in range(40):
            with Counting() if is_outside else other():
                optimizer.zero_grad()
                (weight * (torch.inf if step == 10 else 1)).sum().backward()
                weight.grad.nan_to_num_(0, 0, 0)
                optimizer.step()

    with other() if is_outside else Counting(), gradviz.trace(light=True) as trace:
        steps()
    assert installed() == before
    assert [(each.kind, each.step) for each in trace.findings] == [("nonfinite", 10)]


def test_a_default_device_that_is_set_at_rest_stays_at_the_bottom(tmp_path):
    case = program(before="if step == 99: torch.set_default_device('cpu')\n    y = y * (100 if bad else 1)")
    before = installed()
    result = run(case.code + "torch.set_default_device(None)", tmp_path, light=True)
    assert result.error is None and result.variables["depths"][101] == 2 and installed() == before


def test_a_new_optimizer_begins_in_full():
    with gradviz.trace(light=True) as trace:
        train(30)
        train(30)
    assert "8 of 60 steps in full" in trace.to_dict()["blind_spots"][0]


def test_the_short_paths_change_nothing(tmp_path):
    case = program(
        setup="schedule = torch.optim.lr_scheduler.StepLR(optimizer, 25)",
        after="if bad: F.l1_loss(model(x, bad), y).backward()\n"
        "    nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
        update="optimizer.step()\n    schedule.step()",
    )
    short = traced(case, tmp_path).trace.to_dict()
    with without_short_paths():
        long = traced(case, tmp_path).trace.to_dict()
    for key in ("steps", "backward_calls", "findings", "blind_spots"):
        assert short[key] == long[key]
    assert short["health"]["losses"] == long["health"]["losses"]
    assert short["history"]["routines"] == long["history"]["routines"]


def test_it_keeps_no_tensor_alive():
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)
    gc.disable()
    try:
        with gradviz.trace(light=True):
            for step in range(60):
                hidden = layer(torch.ones(2)).exp() * (torch.nan if step == 50 else 1)
                (loss := hidden.sqrt().sum()).backward()
                if step != 50:
                    optimizer.step()
                watched = [weakref.ref(each) for each in (hidden, loss, layer.weight.grad)]
                del hidden, loss
                optimizer.zero_grad()
                assert [each() for each in watched] == [None] * 3, step
    finally:
        gc.enable()


def test_light_and_deep_exclude_each_other():
    with pytest.raises(ValueError, match="either light or deep"):
        gradviz.trace(light=True, deep=True)
