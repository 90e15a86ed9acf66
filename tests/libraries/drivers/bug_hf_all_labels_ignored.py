"""transformers: a batch whose labels are all -100 gives a NaN loss."""

import torch
from transformers import BertConfig, BertForMaskedLM

model = BertForMaskedLM(
    BertConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(12):
    ids = torch.randint(4, 60, (1, 8))
    labels = ids.masked_fill(torch.rand(1, 8) > 0.15, -100)
    loss = model(input_ids=ids, labels=labels).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
