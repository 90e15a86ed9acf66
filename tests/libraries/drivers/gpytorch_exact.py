import gpytorch
import torch

x = torch.linspace(0, 1, 30)
y = (6 * x).sin() + 0.1 * torch.randn(30)
likelihood = gpytorch.likelihoods.GaussianLikelihood()


class Process(gpytorch.models.ExactGP):
    def __init__(self):
        super().__init__(x, y, likelihood)
        self.mean, self.kernel = (
            gpytorch.means.ConstantMean(),
            gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel()),
        )

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


process = Process()
model = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, process)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(30):
    loss = -model(process(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
