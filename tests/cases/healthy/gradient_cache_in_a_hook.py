import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
optimizer = torch.optim.Adam(encoder.parameters(), lr=0.01)


def cached_loss(batch):
    chunks = batch.split(4)
    with torch.no_grad():
        embeddings = [encoder(chunk).detach().requires_grad_() for chunk in chunks]
    loss = F.cross_entropy(torch.cat(embeddings) @ batch.T, torch.arange(len(batch)))
    loss.backward()
    cache = [embedding.grad for embedding in embeddings]

    def encode_again(upstream):
        with torch.enable_grad():
            for chunk, gradient in zip(chunks, cache):
                ((encoder(chunk) * gradient).sum() * upstream).backward()

    loss = loss.detach().requires_grad_()
    loss.register_hook(encode_again)
    return loss


for step in range(40):
    cached_loss(torch.randn(8, 8)).backward()
    optimizer.step()
    optimizer.zero_grad()
