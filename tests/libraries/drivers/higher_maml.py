import higher
import torch
from torch.nn.functional import cross_entropy

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
x, y = torch.randn(96, 8), torch.randint(3, (96,))
outer, inner = torch.optim.Adam(model.parameters()), torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(15):
    outer.zero_grad()
    for _task in range(2):
        with higher.innerloop_ctx(model, inner, copy_initial_weights=False) as (fast, adapt):
            for _ in range(2):
                adapt.step(cross_entropy(fast(x[:8]), y[:8]))
            cross_entropy(fast(x[8:16]), y[8:16]).backward()
    outer.step()
