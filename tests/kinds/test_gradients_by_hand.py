"""The optimizer does not hold the tensors that the pass reaches, or is not stepped in the usual way."""

import pytest

from tests.kinds.programs import run

START = """\
import torch
model = torch.nn.Linear(4, 1)
def compute():
    x = torch.randn(256, 4)
    return (model(x) - x.sum(1, keepdim=True)).square().mean()
"""
MASTERS = """\
masters = [each.detach().clone().requires_grad_() for each in model.parameters()]
optimizer = torch.optim.SGD(masters, lr={rate})
for _ in range(200):
    model.zero_grad()
    compute().backward()
    for master, each in zip(masters, model.parameters()):
        master.grad = each.grad.clone()
    {step}
    for master, each in zip(masters, model.parameters()):
        each.data.copy_(master.data)
"""
ASKED = """\
optimizer = torch.optim.SGD(model.parameters(), lr={rate})
for each in model.parameters():
    each.grad = torch.zeros_like(each)
for _ in range(200):
    for each, gradient in zip(model.parameters(), torch.autograd.grad(compute(), [*model.parameters()])):
        each.grad.data.copy_(gradient)
    {step}
"""


@pytest.mark.parametrize("loop", [MASTERS, ASKED], ids=["masters", "asked"])
@pytest.mark.parametrize(
    ("rate", "step", "verdict"),
    [
        (0.01, "optimizer.step()", "no problems found"),
        (0.0, "optimizer.step()", "no cause found, but the loss is flat"),
        (0.01, "pass", "no verdict on training: no update could be linked"),
    ],
)
def test_the_verdict_follows_the_loss(loop, rate, step, verdict, tmp_path):
    text = str(run(START + loop.format(rate=rate, step=step), tmp_path).trace)
    assert verdict in text and "ruled out" not in text
    assert ("got its gradients by hand" in text) == (step != "pass")


def test_a_gradient_that_was_set_once_and_is_applied_again_is_stale(tmp_path):
    code = ASKED.format(rate=0.001, step="optimizer.step()").replace(
        "each.grad.data.copy_(", "_ or each.grad.copy_("
    )
    assert [each.kind for each in run(START + code, tmp_path).alarms] == ["stale-gradient"]


IN_HOOKS = """\
optimizers = {each: torch.optim.SGD([each], lr=0.001) for each in model.parameters()}
for each in model.parameters():
    each.register_post_accumulate_grad_hook(lambda parameter: optimizers[parameter].step())
for _ in range(12):
    compute().backward()
"""


def test_an_optimizer_for_each_parameter_makes_one_finding(tmp_path):
    assert [each.kind for each in run(START + IN_HOOKS, tmp_path).alarms] == ["stale-gradient"]


WITHOUT_CLOSURE = """\
optimizer = torch.optim.LBFGS(model.parameters())
for _ in range(20):
    optimizer.zero_grad()
    compute().backward()
"""
WRAPPED = """\
class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.Adam(self.param_groups)
        self.param_groups = self.base.param_groups
other = torch.nn.Linear(4, 1)
optimizer = Wrapper([other.weight, other.bias])
for _ in range(20):
    compute().backward()
    optimizer.base.step()
"""


@pytest.mark.parametrize("loop", [WITHOUT_CLOSURE, WRAPPED], ids=["closure", "wrapper"])
def test_no_edit_makes_a_call_that_the_optimizer_cannot_take(loop, tmp_path):
    (finding,) = run(START + loop, tmp_path).alarms
    edits = [edit.text for fix in finding.fixes for edit in fix.edits]
    assert finding.kind == "not-updated"
    assert not any("step()" in each or "add_param_group" in each for each in edits)
