import torch
from vector_quantize_pytorch import ResidualVQ

model = torch.nn.ModuleList(
    [
        torch.nn.Linear(6, 8),
        ResidualVQ(
            dim=8,
            num_quantizers=3,
            codebook_size=16,
            kmeans_init=True,
            threshold_ema_dead_code=2,
            quantize_dropout=True,
        ),
        torch.nn.Linear(8, 6),
    ]
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    x = torch.randn(4, 10, 6)
    codes, _, commitment = model[1](model[0](x))
    loss = (model[2](codes) - x).square().mean() + commitment.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
