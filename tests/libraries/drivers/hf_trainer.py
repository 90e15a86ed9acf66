import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2, n_positions=16))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (80, 12))]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=16,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        warmup_steps=4,
        bf16=True,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        eval_strategy="steps",
        eval_steps=8,
        optim="adafactor",
    )
    Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4]).train()
