import torch
from monai.data import MetaTensor
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

model, criterion = UNet(2, 1, 2, (4, 8), (2,), num_res_units=1), DiceCELoss(to_onehot_y=True, softmax=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    image = MetaTensor(torch.rand(2, 1, 16, 16))
    loss = criterion(model(image), (image > 0.5).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
