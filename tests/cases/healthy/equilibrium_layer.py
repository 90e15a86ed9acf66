# expect: {"kind": null}
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
f, head = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.Adam([*f.parameters(), *head.parameters()], 1e-2)
for step in range(8):
    x = torch.randn(8, 4)
    with torch.no_grad():
        z = torch.zeros_like(x)
        for _ in range(10):
            z = torch.tanh(f(z) + x)
    z = torch.tanh(f(z) + x)
    z0 = z.clone().detach().requires_grad_()
    f0 = torch.tanh(f(z0) + x)
    def solve(grad, z0=z0, f0=f0):
        g = grad
        for _ in range(5):
            g = torch.autograd.grad(f0, z0, g, retain_graph=True)[0] + grad
        return g
    z.register_hook(solve)
    opt.zero_grad()
    F.mse_loss(head(z), x[:, :1]).backward()
    opt.step()
