import torch
from diffusers import DDPMScheduler, UNet2DModel

model = UNet2DModel(
    8,
    1,
    1,
    layers_per_block=1,
    block_out_channels=(8, 8),
    norm_num_groups=4,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
schedule = DDPMScheduler(50)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    noise, t = torch.randn(2, 1, 8, 8), torch.randint(50, (2,))
    loss = torch.nn.functional.mse_loss(
        model(schedule.add_noise(torch.rand(2, 1, 8, 8), noise, t), t).sample, noise
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
