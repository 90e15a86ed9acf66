"""snntorch: the membrane keeps the last batch's graph when utils.reset is left out."""

import snntorch
import torch
from snntorch import functional

model = torch.nn.Sequential(
    torch.nn.Linear(8, 16),
    snntorch.Leaky(0.9, init_hidden=True, learn_beta=True),
    torch.nn.Linear(16, 3),
    snntorch.Leaky(0.9, init_hidden=True, output=True),
)
criterion = functional.ce_rate_loss()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    x, y = torch.rand(8, 8) * 3, torch.randint(3, (8,))
    loss = criterion(torch.stack([model(x)[0] for _ in range(8)]), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
