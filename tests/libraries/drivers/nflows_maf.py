import torch
from nflows.flows import MaskedAutoregressiveFlow

model = MaskedAutoregressiveFlow(2, 8, 2, 1, batch_norm_between_layers=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    loss = -model.log_prob(torch.randn(16, 2)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
