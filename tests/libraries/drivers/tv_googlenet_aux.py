import torch
from torchvision.models import googlenet

model = googlenet(num_classes=4, init_weights=False)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for _ in range(10):
    x, y = torch.randn(2, 3, 32, 32), torch.randint(4, (2,))
    loss = sum(torch.nn.functional.cross_entropy(head, y) for head in model(x))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
