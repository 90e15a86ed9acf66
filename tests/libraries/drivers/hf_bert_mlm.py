import torch
from transformers import BertConfig, BertForMaskedLM

model = BertForMaskedLM(
    BertConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    ids = torch.randint(4, 60, (2, 12))
    loss = model(input_ids=ids, labels=ids).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
