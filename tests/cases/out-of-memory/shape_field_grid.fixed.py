import torch
from torch import nn

torch.manual_seed(0)
field = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(field.parameters(), lr=0.01)

for step in range(10):
    points = 2 * torch.rand(64, 3) - 1
    distance = points.norm(dim=1, keepdim=True) - 0.5
    loss = nn.functional.mse_loss(field(points), distance)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

# %%
cells = 8
axis = torch.linspace(-1, 1, cells)
grid = torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij"), -1)
with torch.no_grad():
    print((field(grid) < 0).float().mean())
