"""A program with a known fault, and fixes written by hand, right and wrong."""

from gradviz.model.places import Edit, Fix

MODEL = """\
import torch
torch.manual_seed(0)
rnn, head = torch.nn.GRUCell(3, 4), torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD([*rnn.parameters(), *head.parameters()], lr=0.1)
x = torch.randn(5, 3)
"""
LOOP = """\
state = torch.zeros(5, 4)
for step in range(12):
    optimizer.zero_grad()
    state = rnn(x, state)
    loss = (head(state) - 1).square().mean()
    loss.backward()
    optimizer.step()
"""
DETACH = ("rnn(x, state)", "rnn(x, state.detach())")
RETAIN = ("loss.backward()", "loss.backward(retain_graph=True)")


def fix_of(text, *replacements, file=None, cell=None):
    edits = []
    for old, new in replacements:
        ((number, line),) = (pair for pair in enumerate(text.splitlines(True), 1) if old in pair[1])
        where = {
            "file": file and str(file),
            "cell": cell,
            "cell_id": None,
            "start": number,
            "stop": number + 1,
        }
        edits.append(Edit(**where, text=line.replace(old, new), original=line))
    return Fix(title="by hand", safety="safe", edits=tuple(edits))
