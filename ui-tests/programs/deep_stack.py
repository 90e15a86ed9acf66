import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.up, self.down, self.gain = nn.Linear(8, 16), nn.Linear(16, 8), gain

    def forward(self, x):
        hidden = self.up(x).relu()
        return x + self.gain * self.down(hidden)


torch.manual_seed(0)
model = nn.ModuleDict({"blocks": nn.Sequential(*(Block(1e-5 if i == 41 else 0.1) for i in range(65)))})
with torch.no_grad():
    model.blocks[41].down.weight *= 0.01
    model.blocks[7].up.bias[:14] = -100
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(64, 8)
# %%
for _ in range(3):
    loss = model.blocks(x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
