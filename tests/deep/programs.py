"""Runs short training loops under a deep trace."""

import textwrap
from itertools import count

from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.kinds.programs import run

HEAD = """\
import numpy as np
import torch
import torch.nn.functional as F
from torch import fft, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset, TensorDataset
"""

ALTERED = """
first, second, last = layers = nn.ModuleList([nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 1)])
optimizer = torch.optim.SGD(layers.parameters(), 0.01)
seen, mask = {{}}, torch.arange(6.0) % 2
for step in range(3):
    optimizer.zero_grad()
    h = first(torch.randn(8, 4))
    {}
    (last(F.dropout(second(h).tanh(), 0.2)) - 1).square().mean().backward()
    optimizer.step()
"""
"""A loop with one more line, which may change the gradient of `h`."""


def program(*parts):
    return HEAD + "".join(textwrap.dedent(part) + "\n" for part in parts)


def traced(folder, *parts):
    result = run(program(*parts), folder, deep=True)
    assert result.trace.to_dict()["fault"] is None
    assert not [spot for spot in blind_spots(result) if "experiment for" in spot or "it gave" in spot]
    return result


def blind_spots(result):
    return result.trace.to_dict()["blind_spots"]


def remarks(result, topic):
    return [each["text"] for each in result.trace.to_dict()["health"]["summary"] if each["topic"] == topic]


def verdict(result, kind):
    """The severity and the source of each finding of a kind, once a step has been replayed."""
    assert result.error is None and remarks(result, "replayed"), str(result.trace)
    found = [each for each in result.trace.findings if each.kind == kind]
    return [
        (each.severity, each.culprit.source[each.culprit.column : each.culprit.end_column]) for each in found
    ]


def few_steps(most=6):
    """A context in which a program is ended after so many updates."""
    updates = count(1)

    def stop(*_):
        if next(updates) == most:
            raise TimeoutError

    return register_optimizer_step_post_hook(stop)
