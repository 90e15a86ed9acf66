"""torch_geometric: cached=True keeps the graph of learned edge weights."""

import torch
from torch_geometric.nn import GCNConv

model = GCNConv(8, 3, cached=True)
strength = torch.zeros(80, requires_grad=True)
x, edges, y = torch.randn(30, 8), torch.randint(30, (2, 80)), torch.randint(3, (30,))
optimizer = torch.optim.Adam([strength, *model.parameters()])
for _ in range(6):
    loss = torch.nn.functional.cross_entropy(model(x, edges, strength.sigmoid()), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
