import torch
from transformers import ReformerConfig, ReformerModelWithLMHead

model = ReformerModelWithLMHead(
    ReformerConfig(
        vocab_size=64,
        hidden_size=16,
        feed_forward_size=32,
        attention_head_size=8,
        num_attention_heads=2,
        attn_layers=["local", "lsh"],
        axial_pos_shape=[3, 4],
        axial_pos_embds_dim=[8, 8],
        is_decoder=True,
        local_attn_chunk_length=4,
        lsh_attn_chunk_length=4,
        num_buckets=2,
        max_position_embeddings=12,
        hash_seed=0,
    )
).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(18):
    ids = torch.randint(4, 60, (2, 12))
    loss = model(input_ids=ids, labels=ids).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
