import torch
from torch import nn

torch.manual_seed(0)
readings, targets = torch.randn(600, 5), torch.randn(600, 1)
readings[550, 3] = float("nan")
model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
# %%
for start in range(0, 600, 4):
    batch = readings[start : start + 4]
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(batch), targets[start : start + 4])
    loss.backward()
    optimizer.step()
