import schedulefree
import torch
from ema_pytorch import EMA

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
x, y = torch.randn(96, 8), torch.randint(3, (96,))
average = EMA(model, update_after_step=3, update_every=2)
optimizer = schedulefree.RAdamScheduleFree(model.parameters())
for _ in range(30):
    optimizer.train()
    loss = torch.nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    average.update()
