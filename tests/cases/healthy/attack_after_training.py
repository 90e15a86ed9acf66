# expect: {"kind": null}
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), 1e-2)


def backpropagate(x):
    opt.zero_grad()
    F.mse_loss(model(x), torch.ones(8, 1)).backward()


for step in range(40):
    backpropagate(torch.randn(8, 4))
    opt.step()
x = torch.randn(8, 4)
for step in range(40):
    backpropagate(x.requires_grad_())
    x = (x + 0.01 * x.grad.sign()).detach()
