import gpytorch
import torch

x = torch.linspace(0, 1, 30)
y = (6 * x).sin() + 0.1 * torch.randn(30)
likelihood = gpytorch.likelihoods.GaussianLikelihood()


class Process(gpytorch.models.ApproximateGP):
    def __init__(self):
        posterior = gpytorch.variational.CholeskyVariationalDistribution(6)
        super().__init__(gpytorch.variational.VariationalStrategy(self, x[::5], posterior))
        self.mean, self.kernel = (
            gpytorch.means.ConstantMean(),
            gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel()),
        )

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


process = Process()
model = gpytorch.mlls.VariationalELBO(likelihood, process, 30)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(30):
    loss = -model(process(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
