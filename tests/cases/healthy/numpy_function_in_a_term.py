# expect: {"kind": null, "source": "synthetic"}
# Fine: the Function computes in NumPy, and its own backward carries the gradient to the model.
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy().astype(float))).to(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


model = nn.Linear(3, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(5):
    fit = Sine.apply(model(torch.randn(8, 3))).square().mean()
    loss = fit + 0.1 * model.bias.square().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
