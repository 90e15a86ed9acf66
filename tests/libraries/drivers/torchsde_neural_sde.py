import torch
import torchsde


class Drift(torch.nn.Linear):
    noise_type, sde_type = "diagonal", "ito"

    def f(self, t, y):
        return self(y)

    def g(self, t, y):
        return torch.full_like(y, 0.1)


model = Drift(2, 2)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    path = torchsde.sdeint(model, torch.randn(4, 2), torch.tensor([0.0, 1.0]), method="euler", dt=0.25)
    loss = path[-1].square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
