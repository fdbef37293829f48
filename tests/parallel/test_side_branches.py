"""Models and loops that use several streams, by torch's rules, train as they do on one."""

import contextlib
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardq8
from tests import ranks
from tests.models import assert_identical

pytestmark = pytest.mark.nccl
WIDTH = 72


class Block(nn.Module):
    """It has a second branch, as a layer with a shared expert does."""

    def __init__(self, side, detaches):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.side, self.detaches = side, detaches

    def forward(self, inputs):
        # Detached, the branch's backward pass is one that the main stream never needs.
        shared = inputs.detach() if self.detaches else inputs
        if self.side is None:
            branch = self.second(shared)
            return (self.first(inputs) + branch).tanh()
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            branch = self.second(shared)
        inputs.record_stream(self.side)
        trunk = self.first(inputs)
        main.wait_stream(self.side)
        branch.record_stream(main)
        return (trunk + branch).tanh()


class Net(nn.Module):
    def __init__(self, side, habit):
        super().__init__()
        self.blocks = nn.ModuleList(Block(side, habit == "detaches") for _ in range(3))
        self.recomputes = habit == "recomputes"

    def forward(self, values):
        for block in self.blocks:
            recomputes = self.recomputes and values.requires_grad
            values = checkpoint(block, values, use_reentrant=False) if recomputes else block(values)
        return values.square().mean()


@contextlib.contextmanager
def _on(stream):
    """Runs a part of the loop on another stream, in order with the rest."""
    if stream is None:
        yield
        return
    before = torch.cuda.current_stream()
    stream.wait_stream(before)
    with torch.cuda.stream(stream):
        yield
    before.wait_stream(stream)


def _weights_after_training(has_streams, habit, options):
    torch.manual_seed(0)
    side, other = (torch.cuda.Stream() if has_streams else None for _ in range(2))
    module = Net(side, habit).to(ranks.device())
    late = module.blocks[1].second.requires_grad_(habit != "unfreezes")
    optimizer = shardq8.AdamW8bit(module.parameters())
    if options is None:
        model = nn.parallel.DistributedDataParallel(module, bucket_cap_mb=0.04)
    else:
        sizes = {"blocks": [Block]} if options["stage"] == 3 else {"bucket_cap_mb": 0.04}
        model, _ = shardq8.shard(module, optimizer, **options, **sizes)
    torch.manual_seed(dist.get_rank())

    def loss():
        inputs = torch.randn(4, WIDTH).to(late.weight.dtype).pin_memory()
        forward = module if habit == "calls the bare module" else model
        return forward(inputs.to(ranks.device(), non_blocking=True))

    for step in range(3):
        if step == 1:
            late.requires_grad_()
        if step == 1 and habit == "casts":
            module.bfloat16()
        with _on(other if habit == "runs on another stream" else None):
            if habit == "accumulates":
                with model.no_sync():
                    loss().backward()
            result = loss()
            with _on(other if habit == "calls backward on another stream" else None):
                result.backward()
            with _on(other if habit == "steps on another stream" else None):
                optimizer.step()
            optimizer.zero_grad()
    return [getattr(p, "to_local", p.detach)().cpu() for p in module.parameters()]


HABITS = (
    "plain",
    "accumulates",
    "detaches",
    "recomputes",
    "runs on another stream",
    "calls backward on another stream",
    "steps on another stream",
)
CHANGES = ("unfreezes", "casts")


def _compare(cases):
    warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")  # DDP's, at stage 1 too
    torch.cuda.set_device(ranks.device())
    for options, habit in cases:
        weights = (_weights_after_training(each, habit, options) for each in (True, False))
        assert_identical(*weights)


def _run(size, options, habits):
    ranks.run(_compare, size, list(itertools.product(options, habits)), transport="nccl")


def test_ddp_has_no_race():
    _run(2, [None], HABITS)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_no_stage_has_one(stage):
    _run(2, [{"stage": stage}], (*HABITS, *CHANGES))


def test_stage_2s_options_have_none():
    stepping = {"stage": 2, "step_in_backward": True}
    _run(2, [stepping], (*HABITS, *CHANGES, "calls the bare module"))
    _run(2, [{"stage": 2, "compress": True}, stepping | {"compress": True}], ("plain", "casts"))


def test_groups_of_ranks_have_none():
    options = [{"stage": stage, "shard_size": 2} for stage in (1, 2, 3)]
    options.append(options[1] | {"compress": True, "step_in_backward": True})
    _run(4, options, ("plain", "runs on another stream"))
