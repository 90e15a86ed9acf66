import torch
from torch import nn
from torch.nn.functional import softplus

torch.manual_seed(0)
maker = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1))
for_maker = torch.optim.Adam(maker.parameters(), lr=0.001)
for_critic = torch.optim.Adam(critic.parameters(), lr=0.004)
# %%
for _ in range(6):
    fake = maker(torch.randn(32, 4))
    for _ in range(2):
        real = torch.randn(32, 2) + 3
        critic_loss = 10 + softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
        for_critic.zero_grad()
        critic_loss.backward()
        for_critic.step()
    maker_loss = softplus(-critic(fake)).mean()
    for_maker.zero_grad()
    maker_loss.backward()
    for_maker.step()
