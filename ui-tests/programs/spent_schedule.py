import torch
from torch import nn

torch.manual_seed(0)
digits = torch.randint(10, (1920,))
images = (torch.rand(10, 64) - 0.5)[digits] + 0.2 * torch.randn(1920, 64)
batches = list(zip(images.split(32), digits.split(32), strict=True))

# %%
net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.7)
for _epoch in range(3):
    for inputs, labels in batches:
        loss = nn.functional.cross_entropy(net(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
