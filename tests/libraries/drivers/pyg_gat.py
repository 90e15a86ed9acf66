import torch
from torch_geometric.nn import GAT

model = GAT(8, 8, 2, 3, heads=2, dropout=0.2)
x, edges, y = torch.randn(30, 8), torch.randint(30, (2, 80)), torch.randint(3, (30,))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    loss = torch.nn.functional.cross_entropy(model(x, edges), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
