"""Sharding changes nothing: each rank compares itself with one process given the same gradients."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from tests import ranks
from tests.kernels.cases import ELEMENTWISE
from tests.models import Awkward, assert_identical, train, without_names

pytestmark = pytest.mark.keeps_ranks
# The size decides the cuts, which all transports share. Each gets an odd and an even size.
SIZES_AND_TRANSPORTS = [
    *((size, "direct") for size in (1, 2, 3)),
    *((size, "strict") for size in (3, 4)),
    *(pytest.param(size, "nccl", marks=pytest.mark.nccl) for size in (1, 2, 3)),
]


def _reduced(param, stage):
    if param.grad is None:
        return None
    return param.grad.full_tensor() if stage == 2 else param.grad.clone()


def _follow_one_process(module, build, stage, path):
    alone = copy.deepcopy(module)
    expected = build(alone.parameters())
    model, optimizer = shardq8.shard(module, build(module.parameters()), stage, bucket_cap_mb=0.03)
    for step in range(3):
        optimizer.zero_grad()
        model(step * 10 + dist.get_rank()).backward()
        for theirs, ours in zip(alone.parameters(), module.parameters(), strict=True):
            theirs.grad = _reduced(ours, stage)
        optimizer.step()
        expected.step()
    assert_identical(module.state_dict(), alone.state_dict())
    assert [p.stride() for p in module.parameters()] == [p.stride() for p in alone.parameters()]
    shardq8.save(path, model, optimizer)
    saved = torch.load(path, "cpu")["optimizer_states"][0]
    assert_identical(without_names(saved), without_names(expected.state_dict()))
    return shardq8.state_size(optimizer)


def _every_codec(stage, path):
    torch.set_num_threads(1 + dist.get_rank())
    for codec, dtype in [
        ("lattice", torch.float32),
        ("lattice", torch.bfloat16),
        ("dynamic", torch.float32),
        ("fp32", torch.float32),
        ("lattice4", torch.bfloat16),
    ]:
        _follow_one_process(
            Awkward(dtype), lambda p, c=codec: shardq8.AdamW8bit(p, codec=c), stage, path
        )


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize(("size", "transport"), SIZES_AND_TRANSPORTS)
def test_any_world_size_gives_the_bits_of_one_process(run_ranks, size, transport, stage, tmp_path):
    run_ranks(_every_codec, size, stage, tmp_path / "ckpt", transport=transport)


def _every_rule(stage, path):
    for name, cls in ELEMENTWISE.items():
        options = {"momentum": 0.9} if name in ("sgd", "lars", "rmsprop") else {}
        _follow_one_process(Awkward(), lambda p, c=cls, o=options: c(p, lr=0.01, **o), stage, path)


@pytest.mark.parametrize("stage", [1, 2])
def test_every_rule_shards(stage, tmp_path):
    # A rule never sees how its weights travel, so each stage takes one of the transports.
    ranks.run(_every_rule, 3, stage, tmp_path / "ckpt", transport=("direct", "strict")[stage - 1])


@pytest.mark.nccl
def test_every_rule_shards_on_gpus(tmp_path):
    ranks.run(_every_rule, 3, 2, tmp_path / "ckpt", transport="nccl")


class _Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(300).to(ranks.device()))

    def forward(self, seed):
        return (self.weight * (seed + 1)).square().sum()


def _tiny(stage, path):
    return _follow_one_process(
        _Tiny(), lambda p: shardq8.AdamW8bit(p, min_8bit_size=0), stage, path
    )


@pytest.mark.parametrize("stage", [1, 2])
def test_ranks_that_own_nothing(on_each_transport, stage, tmp_path):
    sizes = on_each_transport(_tiny, 4, stage, tmp_path / "ckpt")
    assert [size.codes for size in sizes] == [512, 88, 0, 0]


def _sizes():
    module = nn.Sequential(nn.Embedding(30011, 128), *[nn.Linear(128, 128) for _ in range(5)])
    model, optimizer = shardq8.shard(module, torch.optim.AdamW(module.parameters()))
    train(model, optimizer, 1)
    held = sum(t.untyped_storage().nbytes() for s in optimizer.state.values() for t in s.values())
    assert shardq8.state_size(optimizer).bytes == held
    return held, sum(param.numel() for param in module.parameters())


@pytest.mark.parametrize("size", [2, 3])
def test_state_is_small_and_balanced_with_one_huge_embedding(size):
    held, parameters = zip(*ranks.run(_sizes, size), strict=True)
    assert sum(held) <= 2.05 * parameters[0]
    assert max(held) <= 1.02 * min(held)


def _shard_midway():
    module = Awkward()
    alone = copy.deepcopy(module)
    optimizer, expected = (shardq8.AdamW8bit(each.parameters()) for each in (module, alone))
    train(module, optimizer, 2)
    whole = shardq8.state_size(optimizer).bytes
    model, optimizer = shardq8.shard(module, optimizer)
    assert shardq8.state_size(optimizer).bytes < 0.6 * whole
    train(model, optimizer, 1, first=2)
    model, optimizer = shardq8.shard(module, optimizer)
    train(model, optimizer, 1, first=3)
    train(alone, expected, 4)
    assert_identical(module.state_dict(), alone.state_dict())


def test_an_optimizer_that_has_state_is_sharded_with_it(on_ranks):
    on_ranks(_shard_midway, 2)


def _in_pairs(stage, folder):
    pair = dist.get_rank() // 2
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][pair]
    module = Awkward()
    alone = copy.deepcopy(module)
    expected = shardq8.AdamW8bit(alone.parameters())
    model, optimizer = shardq8.shard(module, torch.optim.AdamW(module.parameters()), stage, group)
    for each, stepper in ((model, optimizer), (alone, expected)):
        each(pair).backward()
        stepper.step()
    assert_identical(module.state_dict(), alone.state_dict())
    for layout, background in (("single", False), ("sharded", True)):
        shardq8.save(folder / f"{pair}", model, optimizer, layout, pair, background=background)
        assert shardq8.load(folder / f"{pair}", model, optimizer) == pair


@pytest.mark.parametrize("stage", [1, 2])
def test_process_groups_train_and_save_apart(on_devices, stage, tmp_path):
    on_devices(_in_pairs, 4, stage, tmp_path)
