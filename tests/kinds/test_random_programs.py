"""Random training programs with at most one planted fault: the culprit, the silence, the same results."""

import textwrap

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.kinds.programs import Case, assert_diagnosed, run

# Lines of `forward`. Each takes the tensor {h} to a new one of the same shape.
HARMLESS = [
    "{h} = torch.tanh({h})",
    "{h} = F.gelu({h}) + 0.1",
    "{h} = {h} + self.side({h})",
    "{h} = F.layer_norm({h}, (6,))",
    "{h} = F.dropout({h}, 0.1)",
    "{h} = {h}.clone()\n{h} += 1",
    "{h} = {h} + ({h}.round() - {h}).detach()",
    "{h} = {h} * {h}.masked_fill(torch.arange(6) == 0, -torch.inf).softmax(1).add(1)",
    "self.peak = {h}.abs().max().item()",
    "{h} = {h} / ({h}.detach().abs().mean() + 1)",
    "{h} = checkpoint(torch.sin, {h}, use_reentrant=False)",
]
IN_FORWARD = [
    ("inplace-modified", None, "{h} = {h}.sigmoid()  # @saved\n{h} *= 2  # @culprit"),
    ("inplace-modified", None, "{h} = {h}.tanh()  # @saved\nrow = {h}[0]\nrow.add_(1)  # @culprit"),
    ("graph-reused", None, "self.kept = torch.tanh({h} + self.kept)  # @culprit\n{h} = self.kept"),
    ("illegal-inplace", None, "left, right = {h}.chunk(2, 1)\nleft *= 2  # @culprit"),
    ("nonfinite", "forward", "{h} = {h} + torch.log({h} - {h}.max())  # @culprit"),
    ("nonfinite", "backward", "{h} = {h} + ({h} - {h}.detach()).sqrt()  # @culprit"),
    ("graph-cut", None, "{h} = {h}.detach()  # @culprit"),
    ("graph-cut", None, "{h} = torch.tensor({h}.tolist())  # @culprit"),
    ("zero-gradient", None, "{h} = torch.sign({h})  # @culprit"),
    ("graph-growth", None, "self.log.append({h})  # @culprit"),
    ("silent-mutation", None, "{h} = {h}.sigmoid()  # @saved\n{h}.data.mul_(2)  # @culprit"),
]
LOOP = {
    "optimizer": "optimizer = {optimizer}(model.parameters(), lr=0.01)",
    "loss": "{loss} = F.cross_entropy(model(torch.randn(8, 4)), torch.randint(3, (8,)))",
    "clear": "optimizer.zero_grad({clear})",
    "step": "optimizer.step()",
}
IN_LOOP = [
    ("loss-misuse", {"loss": LOOP["loss"].replace("cross_entropy", "nll_loss") + "  # @culprit"}),
    ("stale-gradient", {"clear": "pass", "step": "optimizer.step()  # @culprit"}),
    ("not-updated", {"optimizer": "optimizer = {optimizer}(model.last.parameters(), lr=0.01)  # @culprit"}),
    ("not-updated", {"clear": "pass", "step": "optimizer.zero_grad()  # @culprit\noptimizer.step()"}),
]
MODEL = """import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 3)
        self.side = nn.Linear(6, 6).requires_grad_({has_side})
        self.kept, self.log = torch.zeros(8, 6), []
    def forward(self, {h}):
        {h} = self.first({h})
{body}
        return self.last({h})
"""


@st.composite
def programs(draw):
    lines = draw(st.lists(st.sampled_from(HARMLESS), max_size=4))
    loop, expect = dict(LOOP), {"kind": None}
    where = draw(st.sampled_from(["nowhere", "forward", "forward", "loop"]))
    if where == "forward":
        kind, phase, fault = draw(st.sampled_from(IN_FORWARD))
        lines.insert(draw(st.integers(0, len(lines))), fault)
        expect = {"kind": kind, "phase": phase}
    elif where == "loop":
        kind, changes = draw(st.sampled_from(IN_LOOP))
        loop, expect = loop | changes, {"kind": kind}
    order = draw(st.permutations([loop["loss"], loop["clear"]]))
    step = textwrap.indent("\n".join([*order, "{loss}.backward()", loop["step"]]), "    ")
    training = f"model = Net()\n{loop['optimizer']}\nfor _ in range({draw(st.integers(10, 14))}):\n{step}\n"
    if draw(st.booleans()):
        training = f"def main():\n{textwrap.indent(training, '    ')}    return model\ntrained = main()\n"
    text = MODEL.replace("{body}", textwrap.indent("\n".join(lines), " " * 8)) + training
    optimizers = ["torch.optim.SGD", "torch.optim.Adam", "torch.optim.RMSprop"]
    filled = text.format(
        h=draw(st.sampled_from(["x", "hidden", "größe"])),
        has_side=any("self.side" in line for line in lines),
        loss=draw(st.sampled_from(["loss", "cost"])),
        optimizer=draw(st.sampled_from(optimizers)),
        clear=draw(st.sampled_from(["", "set_to_none=False"])),
    )
    case = Case.parse("random", filled)
    case.expect = expect
    return case


@settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(programs())
def test_random_program(tmp_path, case):
    traced = run(case.code, tmp_path)
    assert_diagnosed(case, traced)
    assert traced.outcome == run(case.code, tmp_path, traced=False).outcome
