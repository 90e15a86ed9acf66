import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, TraceEnum_ELBO, autoguide, config_enumerate

data = torch.cat([torch.randn(10) - 3, torch.randn(10) + 3])


@config_enumerate
def mixture():
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(2)))
    means = pyro.sample("means", dist.Normal(0.0, 5.0).expand([2]).to_event(1))
    with pyro.plate("data", 20):
        which = pyro.sample("which", dist.Categorical(weights))
        pyro.sample("seen", dist.Normal(means[which], 1.0), obs=data)


guide = autoguide.AutoNormal(pyro.poutine.block(mixture, hide=["which"]))
svi = SVI(mixture, guide, pyro.optim.ClippedAdam({"lr": 0.05}), TraceEnum_ELBO(max_plate_nesting=1))
for _ in range(30):
    svi.step()
