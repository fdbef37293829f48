"""A job that runs with and without `overlap_step`, and must give the same bits."""

import types

import torch
import torch.distributed as dist
from torch import nn

import shardq8
from tests import ranks
from tests.models import assert_identical


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(64, 96), nn.Linear(96, 64), nn.BatchNorm1d(64)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).tanh())


class Net(nn.Module):
    """It has tied weights, buffers that change, and a layer that only some steps use."""

    def __init__(self):
        super().__init__()
        self.head, self.embedding = nn.Linear(64, 77, bias=False), nn.Embedding(77, 64)
        self.blocks, self.seldom = nn.ModuleList([Block(), Block()]), nn.Linear(64, 64)
        self.head.weight = self.embedding.weight
        self.register_buffer("scale", torch.ones(()))

    def forward(self, tokens, uses_all=True):
        hidden = self.embedding(tokens) * self.scale
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.seldom(hidden) if uses_all else hidden).float().square().mean()


def tokens(seed):
    generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
    return torch.randint(77, (8,), generator=generator, device="cpu").to(ranks.device())


def adamw(module):
    return [torch.optim.AdamW(module.parameters(), lr=0.01)]


def start(overlaps, stage=2, build=Net, optimizers=adamw, dtype=torch.float32, **options):
    torch.manual_seed(0)
    module = build().to(ranks.device(), dtype)
    options |= {"bucket_cap_mb": 0.03, "find_unused_parameters": True, "overlap_step": overlaps}
    model, optimizers = shardq8.shard(module, optimizers(module), stage, **options)
    job = types.SimpleNamespace(module=module, model=model, optimizers=optimizers, step=0)
    job.params, job.optimizer = list(module.parameters()), optimizers[0]
    return job


def take_step(job):
    """Returns the loss. The weights may still be on their way."""
    loss = job.model(tokens(job.step), job.step != 2)
    loss.backward()
    for optimizer in job.optimizers:
        optimizer.step()
    job.model.zero_grad()
    job.step += 1
    return loss.detach()


def compare(between=lambda job: None, before=lambda job: None, steps=3, **options):
    """`between` runs after each step, and what it returns is compared too."""
    results = []
    for overlaps in (False, True):
        job = start(overlaps, **options)
        before(job)
        seen = [(take_step(job), between(job)) for _ in range(steps)]
        results.append((seen, job.module.state_dict()))
    assert_identical(*reversed(results))
    return job
