"""Small training loops around a few lines, for tests that need no whole case."""

START = """import torch
import torch.nn.functional as F
from torch import nn
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
UPDATE = "\noptimizer.zero_grad()\nloss.backward()\noptimizer.step()"


def text(finding):
    return " ".join([finding.title, *finding.notes, *finding.help])


def train(body, steps=6):
    lines = "".join(f"    {line}\n" for line in body.strip().splitlines())
    return f"{START}for step in range({steps}):\n    x = torch.randn(5, 4)\n{lines}"
