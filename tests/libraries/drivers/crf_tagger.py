import torch
from torchcrf import CRF

model = torch.nn.ModuleList([torch.nn.Embedding(20, 4), CRF(4, batch_first=True)])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    words = torch.randint(20, (3, 7))
    loss = -model[1](model[0](words), words % 4, torch.arange(7) < torch.tensor([[7], [5], [2]]))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
