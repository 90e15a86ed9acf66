# expect: {"kind": null}
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
teacher = nn.Linear(4, 3).requires_grad_(False)
labels = nn.Parameter(torch.zeros(8, 3))
x = torch.randn(8, 4)
opt = torch.optim.Adam([labels], 1e-2)
for step in range(8):
    loss = F.cross_entropy(teacher(x), labels.softmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
