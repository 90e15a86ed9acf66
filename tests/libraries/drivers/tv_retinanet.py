import torch
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator

backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.ReLU())
backbone.out_channels = 8
anchors = AnchorGenerator(((8, 16),), ((1.0,),))
model = RetinaNet(backbone, 3, min_size=32, max_size=32, anchor_generator=anchors)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(18):
    targets = [{"boxes": torch.tensor([[4.0, 4, 20, 22]]), "labels": torch.tensor([1])}]
    if step % 4 == 0:  # an image with nothing in it
        targets = [{"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.long)}]
    loss = sum(model([torch.rand(3, 32, 32)], targets).values())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
