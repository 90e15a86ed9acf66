import torch
from timm.models.swin_transformer_v2 import SwinTransformerV2

model = SwinTransformerV2(
    img_size=32, embed_dim=8, depths=(2, 2), num_heads=(1, 2), window_size=4, num_classes=4
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    x, y = torch.randn(2, 3, 32, 32), torch.randint(4, (2,))
    loss = torch.nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
