import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
adam = torch.optim.Adam(net.parameters(), lr=0.01)
# %%
for step in range(14):
    x = torch.randn(32, 4)
    y = x[:, :1] * {6: 30, 12: float("inf")}.get(step, 1)
    fit = nn.functional.mse_loss(net(x), y)
    decay = 0.01 * net[0].weight.square().sum()
    loss = fit + decay
    adam.zero_grad()
    loss.backward()
    adam.step()
