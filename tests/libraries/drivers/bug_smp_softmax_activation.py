"""segmentation-models-pytorch: a model with a softmax activation feeds cross-entropy."""

import torch
from segmentation_models_pytorch.base import SegmentationHead

model = SegmentationHead(3, 4, activation="softmax2d")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    image, mask = torch.randn(2, 3, 8, 8), torch.randint(4, (2, 8, 8))
    loss = torch.nn.functional.cross_entropy(model(image), mask)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
