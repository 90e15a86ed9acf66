import torch
from vector_quantize_pytorch import LFQ

model = torch.nn.ModuleList([torch.nn.Linear(6, 8), LFQ(dim=8, codebook_size=16), torch.nn.Linear(8, 6)])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    x = torch.randn(4, 10, 6)
    codes, _, commitment = model[1](model[0](x))
    loss = (model[2](codes) - x).square().mean() + commitment.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
