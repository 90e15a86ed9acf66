"""One training loop, in which something happens at step 100, long after a light trace has gone to rest."""

import torch

from tests.kinds.programs import Case, run

LATE = 100
_LOOP = """\
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
nan = float("nan")
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 1)
    def forward(self, x, bad):
        h = torch.sigmoid(self.first(x))
        {inside}
        return self.last(h)
model = Net()
optimizer = {optimizer}
{setup}
depths = []
for step in range({steps}):
    bad = step == 100
    x = torch.randn(16, 4)
    y = x.sum(1, keepdim=True)
    {before}
    depths.append(torch._C._len_torch_function_stack())
    {clear}
    out = model(x, bad)
    loss = {loss}
    {backward}
    {after}
    {update}
"""
_PARTS = {
    "optimizer": "torch.optim.Adam(model.parameters(), 0.01)",
    "steps": 120,
    "clear": "optimizer.zero_grad()",
    "loss": "F.mse_loss(out, y)",
    "backward": "loss.backward()",
    "update": "optimizer.step()",
} | dict.fromkeys(["inside", "setup", "before", "after"], "pass")


def program(**parts):
    return Case.parse("light", _LOOP.format(**_PARTS | parts))


def traced(case, folder, **options):
    """The light run, which must be the same as a plain one."""
    result = run(case.code, folder, light=True, **options)
    assert len(result.variables["depths"]) > LATE, result.error
    assert options or result.outcome == run(case.code, folder, traced=False).outcome
    return result


def full_steps(result):
    return [step for step, depth in enumerate(result.variables["depths"]) if depth]


def is_finite(model):
    return all(torch.isfinite(each).all() for each in model.parameters())
