"""`shard_size` shards within groups of ranks, and keeps identical copies across them."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import shardq8
from tests import ranks
from tests.models import Awkward, assert_identical, mlp, without_names


def _optimizers(module):
    others = [p for p in module.parameters() if p not in {module.transposed, module.one_block_over}]
    return [
        shardq8.LAMB8bit(others, lr=0.01, skip_nonfinite=True),
        shardq8.Muon8bit([module.transposed]),
        shardq8.AdamW8bit([module.one_block_over], codec="lattice4"),
    ]


def _step_beside(model, optimizers, alone, expected, step, tolerance):
    """One process gets the reduced gradients, which must be the mean of all the ranks' own."""
    size = dist.get_world_size()
    alone.zero_grad()
    (sum(alone(10 * step + rank) for rank in range(size)) / size).backward()
    model.zero_grad()
    model(10 * step + dist.get_rank()).backward()
    norm = nn.utils.get_total_norm([p.grad for p in alone.parameters() if p.grad is not None])
    found = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    torch.testing.assert_close(found, norm, rtol=tolerance, atol=0)
    for theirs, ours in zip(alone.parameters(), model.parameters(), strict=True):
        if ours.grad is not None:
            reduced = getattr(ours.grad, "full_tensor", ours.grad.clone)()
            assert (reduced - theirs.grad).norm() <= tolerance * theirs.grad.norm()
            theirs.grad = reduced
    for optimizer in (*optimizers, *expected):
        optimizer.step()
    assert_identical(model.module.state_dict(), alone.state_dict())


@mock.patch.dict(os.environ, GROUP_RANK="0")  # ranks that share a real GPU pose as nodes
def _regroup(folder, layouts):
    """Each layout resumes from the checkpoint of the one before."""
    alone = Awkward()
    expected, sizes = _optimizers(alone), []
    for step, (stage, shard_size, compress) in enumerate(layouts):
        module = Awkward() if step else copy.deepcopy(alone)
        options = {"shard_size": shard_size, "compress": compress, "bucket_cap_mb": 0.03}
        model, optimizers = shardq8.shard(module, _optimizers(module), stage, **options)
        if step:
            shardq8.load(folder / "sharded", model, optimizers)
        for half in (0, 1):
            tolerance = 0.02 if compress else 1e-5
            _step_beside(model, optimizers, alone, expected, 2 * step + half, tolerance)
        for layout in ("single", "sharded"):
            shardq8.save(folder / layout, model, optimizers, layout)
        saved = torch.load(folder / "single", "cpu")["optimizer_states"]
        for ours, theirs in zip(saved, expected, strict=True):
            assert_identical(without_names(ours), without_names(theirs.state_dict()))
        on_disk = sum(file.stat().st_size for file in (folder / "sharded").glob("*.safetensors"))
        assert on_disk < 1.1 * (folder / "single").stat().st_size
        with shardq8.moments(optimizers[0], module.huge) as ours:
            pass
        with shardq8.moments(expected[0], alone.huge) as theirs:
            assert_identical(ours, theirs)
        sizes.append(
            shardq8.state_size(optimizers[0]).codes / shardq8.state_size(expected[0]).codes
        )
    return sizes


LAYOUTS = [(2, 2, False), (1, 2, False), (2, 2, True), (2, 1, True), (1, 1, False), (2, 4, False)]


@pytest.mark.parametrize("transport", ["direct", "strict"])
def test_any_grouping_has_the_bits_of_one_process_and_loads_any_other(transport, tmp_path):
    by_rank = ranks.run(_regroup, 4, tmp_path, LAYOUTS, transport=transport)
    for (_, size, _), shares in zip(LAYOUTS, zip(*by_rank, strict=True), strict=True):
        assert sum(shares[:size]) == pytest.approx(1)
        assert shares == shares[:size] * (4 // size)


@pytest.mark.nccl
def test_groups_on_gpus(tmp_path):
    ranks.run(_regroup, 4, tmp_path, LAYOUTS[:3], transport="nccl")


def _trained(stage, hook=None, **options):
    torch.manual_seed(0)
    module = mlp(70, 71, 72, 3)
    optimizers = [
        torch.optim.AdamW(module[:3].parameters()),
        torch.optim.Rprop(module[4].parameters()),
    ]
    model, _ = shardq8.shard(module, optimizers, stage, bucket_cap_mb=0.01, **options)
    if hook:
        model.register_comm_hook(None, hook)
    for step in range(3):
        module[2].requires_grad_(step != 1)
        generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
        model(torch.randn(4, 70, generator=generator)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    ranks.assert_same_on_all_ranks(module.parameters())
    return module.state_dict()


def _with_other_options():
    with pytest.raises(ValueError, match=r"shard_size=3 does not divide.*\[1, 2, 4\]"):
        _trained(2, shard_size=3)
    for options in ({}, {"compress": True}):
        early = _trained(2, shard_size=2, step_in_backward=True, **options)
        assert_identical(early, _trained(2, shard_size=2, **options))
    for stage in (1, 2):
        torch.testing.assert_close(_trained(stage, shard_size=2), _trained(stage))
    hook = default_hooks.fp16_compress_hook
    assert_identical(_trained(1, hook, shard_size=2), _trained(1, hook))


def test_it_works_with_the_other_options():
    ranks.run(_with_other_options, 4)
