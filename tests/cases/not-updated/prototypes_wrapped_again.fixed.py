# expect: {"kind": null}
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proto = nn.Parameter(torch.randn(3, 5))
        self.body = nn.Linear(5, 5)
    def forward(self, x):
        return self.body(x) @ F.normalize(self.proto).T
net = Net()
opt = torch.optim.SGD(net.parameters(), 0.1)
for step in range(10):
    x = torch.randn(8, 5)
    opt.zero_grad()
    F.cross_entropy(net(x), x[:, :3].argmax(1)).backward()
    opt.step()
