"""transformers: CTRL scales the embeddings in place, which fails when they are a leaf."""

import torch
from transformers import CTRLConfig, CTRLLMHeadModel

model = CTRLLMHeadModel(CTRLConfig(vocab_size=64, n_embd=16, dff=32, n_layer=1, n_head=2))
prompt = torch.randn(1, 6, 16, requires_grad=True)
optimizer = torch.optim.Adam([prompt])
for _ in range(6):
    loss = model(inputs_embeds=prompt, labels=torch.arange(6)[None]).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
