import torch
from pytorch_metric_learning import losses

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
x, y = torch.randn(96, 8), torch.randint(3, (96,))
criterion = losses.CrossBatchMemory(losses.SupConLoss(), 3, memory_size=32)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(30):
    rows = torch.randint(96, (8,))
    loss = criterion(model(x[rows]), y[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
