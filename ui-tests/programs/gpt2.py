import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
BLOCKS, STEPS = 12, 3
WORDS, LENGTH, WIDTH, HEADS = 40, 8, 16, 2


class Conv1D(nn.Linear):
    def forward(self, x):
        flat = torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight.t())
        return flat.view(*x.shape[:-1], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn, self.c_proj = Conv1D(WIDTH, 3 * WIDTH), Conv1D(WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        parts = self.c_attn(x).split(WIDTH, dim=2)
        query, key, value = (part.view(len(x), LENGTH, HEADS, -1).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.dropout(self.c_proj(attended.transpose(1, 2).contiguous().view(x.shape)))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_fc, self.c_proj = Conv1D(WIDTH, 4 * WIDTH), Conv1D(4 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        wide = self.c_fc(x)
        active = 0.5 * wide * (1 + torch.tanh(0.7979 * (wide + 0.044715 * wide.pow(3))))
        return self.dropout(self.c_proj(active))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(WIDTH), Attention()
        self.ln_2, self.mlp = nn.LayerNorm(WIDTH), MLP()

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.h = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.ln_f, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, tokens):
        x = self.wte(tokens) + self.wpe(torch.arange(LENGTH))
        for block in self.h:
            x = block(x)
        return self.lm_head(self.ln_f(x))


model = GPT2()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
tokens = torch.randint(WORDS, (2, LENGTH + 1))
# %%
for _ in range(STEPS):
    optimizer.zero_grad()
    logits = model(tokens[:, :-1])
    loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
