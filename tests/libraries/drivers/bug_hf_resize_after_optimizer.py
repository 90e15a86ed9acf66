"""transformers: resize_token_embeddings replaces the head that the optimizer holds."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model.resize_token_embeddings(70, mean_resizing=False)
for _ in range(18):
    ids = torch.randint(4, 60, (2, 12))
    loss = model(input_ids=ids, labels=ids).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
