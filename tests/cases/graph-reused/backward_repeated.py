# expect: {"kind": "graph-reused", "raises": "RuntimeError", "names": ["loss"]}
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), 1e-2)
for step in range(10):
    x = torch.randn(8, 4)
    loss = F.mse_loss(model(x), x[:, :1])  # @culprit
    opt.zero_grad()
    loss.backward()
    if step == 7:
        loss.backward()
    opt.step()
