"""Runs the same script under DDP and under shardq8, and compares what it returns."""

import contextlib
import logging
import traceback
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import _pytree

import shardq8
from tests import ranks

WIDTH = 7  # which no number of ranks here divides


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Net(nn.Module):
    """At stage 3 its layers are blocks, and its two ends are in none."""

    def __init__(self, layer=Layer, depth=2):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(layer() for _ in range(depth))
        self.last = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return self.last(x)


def batch(step, rows=4, rank=None):
    seed = 100 * step + (dist.get_rank() if rank is None else rank)
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, WIDTH, generator=generator).to(ranks.device())


class Job:
    """A habit makes its model and optimizer through this. Stage 0 is DDP with torch's AdamW."""

    def __init__(self, stage, **options):
        self.stage, self._options = stage, options
        torch.manual_seed(0)

    def wrap(self, net, params=None, ddp_only=None, **options):
        """`ddp_only` holds options that DDP needs for the script, and that we must not need."""
        net.to(ranks.device())
        params = net.parameters() if params is None else params
        # With a large eps, Adam's update depends on the gradient's scale, so a wrong one shows.
        optimizer = torch.optim.AdamW(params, lr=0.05, eps=0.01, weight_decay=0.1)
        options |= (ddp_only or {}) if self.stage < 2 else {}
        if not self.stage:
            return nn.parallel.DistributedDataParallel(net, **options), optimizer
        return shardq8.shard(net, optimizer, self.stage, codec="fp32", **options, **self._options)

    def gathered(self, module):
        return shardq8.gathered(module) if self.stage else contextlib.nullcontext()


def step(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train(model, optimizer, steps=3, first=0):
    """Three steps, since stage 3 learns the order of the first and trusts it in the others."""
    for number in range(first, first + steps):
        step(optimizer, model(batch(number)).square().mean())


def snapshot(value):
    def plain(each):
        if isinstance(each, nn.Module):
            return {name: plain(param) for name, param in each.named_parameters()}
        if not isinstance(each, torch.Tensor):
            return each
        each = each.detach()
        return (each.full_tensor() if hasattr(each, "full_tensor") else each).to("cpu", copy=True)

    return _pytree.tree_map(plain, value)


def quieten():
    logging.getLogger("shardq8").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "find_unused_parameters=True was specified")
    if ranks.device().type == "cuda":
        torch.cuda.set_device(ranks.device())


def failures(cases):
    """Runs each `(name, function)`, and returns the tracebacks by name."""
    found = {}
    for name, case in cases:
        try:
            case()
        except Exception:
            found[name] = traceback.format_exc(limit=-6)
    return found


def require_none(by_rank):
    found = next(filter(None, by_rank), {})
    assert not found, "\n".join(f"{name}: {trace}" for name, trace in found.items())
