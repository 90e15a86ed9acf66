# expect: {"kind": "loss-misuse", "names": [], "raises": null}
import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.Adam(net.parameters(), 1e-2)
criterion = nn.CrossEntropyLoss()
for step in range(8):
    x = torch.randn(16, 4)
    loss = criterion(net(x).squeeze(1), (x[:, 0] > 0).float())  # @culprit
    opt.zero_grad()
    loss.backward()
    opt.step()
