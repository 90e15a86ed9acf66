import torch
from captum.robust import PGD

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
x, y = torch.randn(96, 8), torch.randint(3, (96,))
attack = PGD(model, torch.nn.CrossEntropyLoss(reduction="none"))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    hard = attack.perturb(x, 0.1, 0.05, 2, y)
    loss = torch.nn.functional.cross_entropy(model(hard), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
