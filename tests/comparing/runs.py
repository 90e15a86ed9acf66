"""One training script, traced as it is and with a change."""

import runpy
from itertools import count

import gradviz

SCRIPT = """\
import torch
import torch.nn.functional as F
from torch import nn

class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return 2 * g

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 16)
        self.norm = nn.LayerNorm(16)
        self.drop = nn.Dropout(0.1)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        h = self.norm(self.first(x))
        h = F.relu(h)
        h = h * 0.5
        return self.head(self.drop(h))

torch.manual_seed(0)
data, labels = torch.randn(8, 16, 8), torch.randint(3, (8, 16))
model = Net()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(6):
    x, y = data[step % 8], labels[step % 8]
    x = x / 2
    loss = F.cross_entropy(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
BY_HAND = (
    "    opt.step()",
    "    with torch.no_grad():\n        for p in model.parameters():\n            p -= 0.1 * p.grad",
)
REWRITE = "h * 0.5", "h * 1.5 / 3"
_numbers = count()


def traced(folder, *changes, deep=True, light=False, script=SCRIPT):
    for old, new in changes:
        assert old in script
        script = script.replace(old, new)
    path = folder / f"run{next(_numbers)}.py"
    path.write_text(script)
    with gradviz.trace(deep=deep, light=light) as trace:
        runpy.run_path(str(path))
    data = trace.to_dict()
    assert not data["fault"] and not [spot for spot in data["blind_spots"] if "fingerprints" in spot]
    return trace


def span(difference):
    place = difference["place"]
    return place["source"][place["column"] : place["end_column"]]
