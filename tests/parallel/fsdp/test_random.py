"""Seeded random models, options and expressions, beside DDP and plain tensors."""

import contextlib
import functools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import ranks
from tests.parallel.fsdp import harness
from tests.parallel.fsdp.harness import WIDTH, Job, batch, snapshot


class RandomLayer(nn.Module):
    def __init__(self, chance):
        super().__init__()
        inner = chance.choice([1, 2, 5, 16])
        self.up, self.down = nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH, chance.random() < 0.5)
        self.gain = nn.Parameter(torch.ones(chance.choice([(), (1,), (WIDTH,), (1, WIDTH)])))
        self.norm = chance.choice([nn.LayerNorm, nn.BatchNorm1d, nn.Identity])(WIDTH)
        self.unused = nn.Linear(2, 3) if chance.random() < 0.3 else None
        self.clamps = chance.random() < 0.3

    def forward(self, x):
        if self.clamps:
            self.up.weight.data.clamp_(-0.3, 0.3)
        return x + self.gain * self.down(self.up(self.norm(x)).tanh())


class RandomNet(nn.Module):
    def __init__(self, chance):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(RandomLayer(chance) for _ in range(chance.randint(2, 4)))
        if chance.random() < 0.3:
            self.last.weight = self.first.weight
        for part in self.modules():
            if part is not self and part is not self.last and chance.random() < 0.1:
                part.requires_grad_(False)
        self.last.bias.requires_grad_()
        self.recomputes = chance.random() < 0.3

    def forward(self, x, route):
        x = self.first(x)
        for layer in map(self.layers.__getitem__, route):
            x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
        return self.last(x).square().mean()


def _trained(seed, stage):
    chance, size = random.Random(seed), dist.get_world_size()
    options = {"shard_size": chance.choice([n for n in range(2, size + 1) if size % n == 0])}
    blocks = chance.choice([None, None, [], [nn.Linear], [nn.Linear, RandomLayer]])
    job = Job(stage, **options | ({"blocks": blocks} if stage == 3 else {}))
    net, differs = RandomNet(chance), chance.random() < 0.3
    for layer in net.layers if differs else ():
        layer.clamps = False  # a write on only some ranks would make DDP's replicas differ
    unused = {"find_unused_parameters": True}
    model, optimizer = job.wrap(net, ddp_only=unused, **unused if differs else {})
    route, norms = range(len(net.layers)), []
    accumulates, clips = chance.choice([None, "no_sync", "sync"]), chance.random() < 0.5
    for step in range(4):
        if chance.random() < 0.3:
            route = chance.choices(range(len(net.layers)), k=chance.randint(0, 4))
        own = random.Random(f"{seed} {step} {dist.get_rank()}")
        kept = [index for index in route if not differs or own.random() < 0.7]
        if accumulates:
            with model.no_sync() if accumulates == "no_sync" else contextlib.nullcontext():
                model(batch(step + 10), kept).backward()
        model(batch(step), kept).backward()
        if clips:
            norms.append(nn.utils.clip_grad_norm_(net.parameters(), 0.3).item())
        optimizer.step()
        optimizer.zero_grad()
    return snapshot((net, norms))


def _compare_training(seed):
    expected = _trained(seed, 0)
    for stage in (3, 1 + seed % 2):
        torch.testing.assert_close(_trained(seed, stage), expected, atol=1e-4, rtol=1e-4)


WRITES = [
    lambda t, other, mask: t.mul_(0.5).add_(other, alpha=0.25),
    lambda t, other, mask: t.masked_fill_(mask, -1.0),
    lambda t, other, mask: t.copy_(torch.where(mask, t, other)),
    lambda t, other, mask: t.addcmul_(other, mask[:1].float()),
    lambda t, other, mask: t.__setitem__(mask, 2.0),
    lambda t, other, mask: t[-1:].neg_(),
    lambda t, other, mask: t.view(-1)[::2].mul_(3),
    lambda t, other, mask: t.copy_(other.flip(0)),
    lambda t, other, mask: torch.maximum(t, other, out=t),
    lambda t, other, mask: torch._foreach_lerp_([t, other], [other, mask.float()], 0.5),
    lambda t, other, mask: t.div_(t.abs().max().clamp(min=1)),
    lambda t, other, mask: t.uniform_(),
    lambda t, other, mask: t.__iadd__(1 - other),
]
READS = [
    *(getattr(torch, name) for name in ("sum", "mean", "max", "amin", "norm", "median", "argmax")),
    lambda t: torch.linalg.vector_norm(t, 3),
    lambda t: t.norm(p=1, dim=0),
    lambda t: (t > 0).all(),
    lambda t: (t > 0).sum(),
    lambda t: torch.where(t > 0)[0],
    lambda t: t.double().cumsum(0),
    lambda t: t.bfloat16().mean(),
    lambda t: 2 / (t.square() + 1),
    lambda t: t * batch(0)[0, 0].expand(t.shape),  # which differs from rank to rank
    lambda t: torch.cat([t, t.clone()]),
    lambda t: t.new_ones(2) + t.numel(),
    lambda t: torch.zeros_like(t, dtype=torch.int32),
    lambda t: torch.stack(torch._foreach_norm([t, t + 1], float("inf"))),
    lambda t: list(t),
]


def _computed(seed, stage):
    chance, job = random.Random(seed), Job(stage)
    shape = [chance.choice([1, 2, 3, 5, 8]) for _ in range(chance.randint(1, 3))]
    job.wrap(net := nn.ParameterList(torch.randn(shape) for _ in range(2)))
    mask, found = (torch.rand(shape) < 0.5).to(ranks.device()), []
    for _ in range(12):
        target, other = chance.sample(list(net), 2)
        with torch.no_grad():
            chance.choice(WRITES)(chance.choice([target, target.data]), other.detach(), mask)
        found.append(snapshot(chance.choice(READS)(chance.choice([target, other.detach()]))))
    return snapshot(net), found


def _compare_expressions(seed):
    torch.testing.assert_close(_computed(seed, 3), _computed(seed, 0))


def _all_seeds(seeds):
    harness.quieten()
    return harness.failures(
        (f"{compare.__name__}({seed})", functools.partial(compare, seed))
        for seed in seeds
        for compare in (_compare_training, _compare_expressions)
    )


@pytest.mark.parametrize(
    ("size", "transport", "seeds"),
    [(2, "gloo", range(12)), (3, "gloo", range(12, 18)), (4, "nccl", range(18, 22))],
)
def test_random_jobs_give_ddps_result(size, transport, seeds):
    harness.require_none(ranks.run(_all_seeds, size, seeds, transport=transport, timeout=400))
