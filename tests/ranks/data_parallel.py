"""A program for torchrun. The rank in argv[2] is fed negative numbers in step 4."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

parallelism, unlucky = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
if parallelism in ("ddp", "bypass"):
    net = nn.parallel.DistributedDataParallel(net)
elif parallelism == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)


def across_ranks(scores):
    """Collective calls that write in place and that fill an empty tensor."""
    mean, everyone = scores.detach().mean(0), torch.empty(5 * dist.get_world_size(), 1)
    dist.all_reduce(mean)
    dist.all_gather(list(everyone.chunk(dist.get_world_size())), scores.detach())
    return (scores - mean) @ everyone.T


for step in range(7):
    batch = torch.rand(5, 4) + (-5 if (rank, step) == (unlucky, 4) else 1 + rank)
    features = batch.log()
    scores = net.module(features) if parallelism == "bypass" else net(features)
    loss = (across_ranks(scores) if parallelism == "in-forward" else scores).square().mean()
    optimizer.zero_grad()
    loss.backward()
    if parallelism == "by-hand":
        for parameter in net.parameters():
            dist.all_reduce(parameter.grad)
    optimizer.step()

collectives = dist.group.WORLD._get_sequence_number_for_group()
sys.stdout.write(f"rank {rank}: loss {loss.item().hex()} after {collectives} collective calls\n")
dist.destroy_process_group()
