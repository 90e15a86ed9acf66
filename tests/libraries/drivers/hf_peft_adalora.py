import torch
from peft import AdaLoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

model = get_peft_model(
    LlamaForCausalLM(
        LlamaConfig(
            vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
        )
    ),
    AdaLoraConfig(init_r=4, target_r=2, tinit=3, tfinal=3, deltaT=2, total_step=18, task_type="CAUSAL_LM"),
).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(18):
    ids = torch.randint(4, 60, (2, 12))
    loss = model(input_ids=ids, labels=ids).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    model.base_model.update_and_allocate(step)
