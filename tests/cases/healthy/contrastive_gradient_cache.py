# expect: {"kind": null}
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
enc = nn.Linear(6, 4)
opt = torch.optim.SGD(enc.parameters(), 0.1)
for step in range(10):
    chunks = torch.randn(3, 4, 6)
    with torch.no_grad():
        reps = torch.cat([enc(c) for c in chunks])
    reps.requires_grad_()
    F.cross_entropy(reps @ reps.T, torch.arange(12)).backward()
    opt.zero_grad()
    for c, g in zip(chunks, reps.grad.split(4)):
        enc(c).backward(g)
    opt.step()
