import torch
from pytorch_optimizer import SAM
from torch.nn.functional import cross_entropy

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
x, y = torch.randn(96, 8), torch.randint(3, (96,))
optimizer = SAM(model.parameters(), torch.optim.SGD, lr=0.1)
for _ in range(30):
    cross_entropy(model(x), y).backward()
    optimizer.first_step(zero_grad=True)
    cross_entropy(model(x), y).backward()
    optimizer.second_step(zero_grad=True)
