import torch
from transformers import SwitchTransformersConfig, SwitchTransformersForConditionalGeneration

model = SwitchTransformersForConditionalGeneration(
    SwitchTransformersConfig(
        vocab_size=64,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
        num_decoder_layers=2,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
        num_experts=4,
    )
).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    ids = torch.randint(4, 60, (2, 12))
    loss = model(input_ids=ids, labels=ids).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
