import timm
import timm.utils
import torch
from timm.optim import create_optimizer_v2

model = timm.create_model("test_efficientnet", num_classes=4, drop_path_rate=0.2)
average = timm.utils.ModelEmaV3(model)
optimizer = create_optimizer_v2(model, "lookahead_lamb", lr=1e-3)
for _ in range(18):
    x, y = torch.randn(2, 3, 64, 64), torch.randint(4, (2,))
    loss = torch.nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    average.update(model)
