"""A program for torchrun, whose parameters are DTensors. Each run saves its traces in a folder.

In the last step but one, rank 1 can make a NaN. Numbers are read at once, or late as on a device.
"""

import json
import os
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradviz
from gradviz.capture.measure import numbers
from gradviz.model import storage
from gradviz.ranks.process import Process

GAPS = {"healthy": 1.0, "forward": -1.0, "backward": 0.0}
READS = {"early": numbers.reads_at_once, "late": lambda tensor: False}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.gap = nn.Linear(4, 8), nn.Linear(8, 4), 1.0

    def forward(self, inputs):
        hidden = self.up(inputs).tanh()
        hidden = hidden + (hidden - hidden.detach() + self.gap).sqrt()  # culprit
        return inputs + self.down(hidden)


def fsdp(net, mesh):
    """Each block's whole weights are freed after its forward, and gathered again for its backward."""
    for part in (*net, net):
        fully_shard(part, mesh=mesh)


def tensor_parallel(net, mesh):
    for block in net:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def dtensors_throughout(net, mesh):
    """The activations between the two layers are DTensors too."""
    for block in net:
        plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
        parallelize_module(block, mesh, plan)


def rows_apart(net, mesh):
    """Each rank has its own rows, which are gathered before a block and scattered after it."""
    for block in net:
        plan = {
            "up": ColwiseParallel(input_layouts=Shard(0)),
            "down": RowwiseParallel(output_layouts=Shard(0)),
        }
        parallelize_module(block, mesh, plan)


def train(shard, gap, context, steps=6):
    torch.manual_seed(0)
    net = nn.Sequential(Block(), Block())
    shard(net, MESH)
    optimizer = torch.optim.Adam(net.parameters())
    torch.manual_seed(dist.get_rank() if shard is fsdp else 0)
    before = dist.group.WORLD._get_sequence_number_for_group()
    with context:
        for step in range(steps):
            net[1].gap = gap if (dist.get_rank(), step) == (1, steps - 2) else 1.0
            optimizer.zero_grad()
            net(torch.randn(5, 4)).square().mean().backward()
            if shard is fsdp:
                nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
    weights = [getattr(each, "to_local", each.detach)().tolist() for each in net.parameters()]
    return {
        "collectives": dist.group.WORLD._get_sequence_number_for_group() - before,
        "weights": str(weights),
    }


def traced(run, shard, gap, steps=6, **options):
    results[run] = train(shard, gap, gradviz.trace(**options), steps)
    Path(run).mkdir(exist_ok=True)
    gradviz.last().save(path := Path(run, f"rank-{dist.get_rank()}.gradtrace"))
    storage.save(Process.from_environment(os.environ).stamp(storage.load(path)), path)


def silent(fault, **options):
    """The findings for a fault that raises nothing. Gradients are added up over two passes."""
    torch.manual_seed(0)
    with gradviz.trace(**options) as trace:
        with torch.device("meta"):
            body, head = net = nn.Sequential(Block(), nn.Linear(4, 1))
        for part in (body, head):
            fully_shard(part, mesh=MESH)
        for parameter in net.to_empty(device="cpu").parameters():
            parameter.detach().to_local().normal_(std=0.3)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.0 if fault == "no rate" else 0.01)
        for _ in range(8):
            for is_last in (False, True):
                body.set_requires_gradient_sync(is_last)
                hidden = body(torch.randn(5, 4))
                if fault == "gathered":
                    dist.all_gather(parts := [torch.empty(5, 4), torch.empty(5, 4)], hidden)
                    hidden = torch.cat(parts)
                head(hidden.detach() if fault == "detached" else hidden).square().mean().backward()
            optimizer.step()
            if fault != "not cleared":
                optimizer.zero_grad()
    data = trace.to_dict()
    return {"findings": [each["title"] for each in data["findings"]], "blind": data["blind_spots"]}


dist.init_process_group("gloo")
MESH, results = init_device_mesh("cpu", (dist.get_world_size(),)), {}
traced("fsdp-light", fsdp, GAPS["forward"], steps=42, light=True)
for shard in (fsdp, tensor_parallel, dtensors_throughout, rows_apart):
    results[f"{shard.__name__}-plain"] = train(shard, 1.0, nullcontext())
    for (name, gap), reading in product(GAPS.items(), READS):
        numbers.reads_at_once = READS[reading]
        traced(f"{shard.__name__}-{name}-{reading}", shard, gap)
for fault in ("none", "no rate", "gathered", "detached", "not cleared"):
    results[fault] = silent(fault)
results["deep"] = silent("none", deep=True)
Path(f"results-{dist.get_rank()}.json").write_text(json.dumps(results))
dist.destroy_process_group()
