# expect: {"kind": null}
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.Adam(net.parameters(), 1e-2)
for step in range(8):
    x = torch.randn(16, 4)
    y = (x[:, :1] > 0).float()
    loss = F.binary_cross_entropy_with_logits(net(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
