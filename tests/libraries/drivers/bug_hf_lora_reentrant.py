"""peft: reentrant checkpointing of frozen inputs starves the adapters, while the head learns."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import BertConfig, BertForSequenceClassification

model = get_peft_model(
    BertForSequenceClassification(
        BertConfig(
            vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
        )
    ),
    LoraConfig(r=2, task_type="SEQ_CLS"),
).train()
model.gradient_checkpointing_enable({"use_reentrant": True})
model.disable_input_require_grads()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    ids = torch.randint(4, 60, (2, 12))
    loss = model(input_ids=ids, labels=torch.tensor([0, 1])).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
