import normflows as nf
import torch

model = nf.NormalizingFlow(
    nf.distributions.DiagGaussian(2),
    [
        nf.flows.AutoregressiveRationalQuadraticSpline(2, 1, 8),
        nf.flows.LULinearPermute(2),
        nf.flows.ActNorm(2),
    ],
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    loss = model.forward_kld(torch.randn(16, 2) * 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
