"""transformers: Wav2Vec2ForCTC with a transcript longer than the frames."""

import torch
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

model = Wav2Vec2ForCTC(
    Wav2Vec2Config(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        conv_dim=(8, 8),
        conv_stride=(4, 4),
        conv_kernel=(8, 4),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        mask_time_length=2,
    )
).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(6):
    audio, labels = torch.randn(2, 320), torch.randint(1, 60, (2, 10 + 4 * step))
    loss = model(audio, labels=labels).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
