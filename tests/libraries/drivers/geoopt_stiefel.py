import geoopt
import torch

basis = geoopt.ManifoldParameter(geoopt.Stiefel().random(6, 2))
x = torch.randn(32, 6)
optimizer = geoopt.optim.RiemannianSGD([basis], lr=0.1)
for _ in range(18):
    loss = (x @ basis @ basis.T - x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
