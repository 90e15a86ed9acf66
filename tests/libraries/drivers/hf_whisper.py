import torch
from transformers import WhisperConfig, WhisperForConditionalGeneration

model = WhisperForConditionalGeneration(
    WhisperConfig(
        vocab_size=64,
        d_model=16,
        num_mel_bins=8,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        max_source_positions=10,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
    )
).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    audio, labels = torch.randn(2, 8, 20), torch.randint(3, 60, (2, 6))
    loss = model(audio, labels=labels).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
