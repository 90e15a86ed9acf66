import torch
from transformers import ViTMAEConfig, ViTMAEForPreTraining

model = ViTMAEForPreTraining(
    ViTMAEConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=16,
        patch_size=4,
        decoder_hidden_size=16,
        decoder_num_hidden_layers=1,
        decoder_num_attention_heads=2,
        decoder_intermediate_size=32,
    )
).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    pixels = torch.randn(2, 3, 16, 16)
    loss = model(pixels).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
