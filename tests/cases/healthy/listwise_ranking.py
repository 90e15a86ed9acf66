# expect: {"kind": null}
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.Adam(net.parameters(), 1e-2)
for step in range(8):
    x = torch.randn(16, 4)
    loss = F.cross_entropy(net(x).squeeze(1), x[:, 0].softmax(0))
    opt.zero_grad()
    loss.backward()
    opt.step()
