# expect: {"kind": null}
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
seen = []
net[1].register_forward_hook(lambda module, args, out: seen.append(out.detach()))
opt = torch.optim.Adam(net.parameters(), 1e-2)
for step in range(20):
    x = torch.randn(16, 4)
    opt.zero_grad()
    F.mse_loss(net(x), x[:, :1]).backward()
    opt.step()
