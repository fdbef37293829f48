"""NCCL connects at set-up and never after it, and all ranks launch collectives in one order."""

import functools
import os
import random
import time
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from shardq8.comm import side_group
from shardq8.comm.group import Group
from shardq8.parallel.engine import ModelEngine
from tests import pretend_gpu, ranks
from tests.models import mlp

on_pretend_gpus = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPUs here are real")


class _Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

    def forward(self, order):
        values = torch.ones(2, 64, device=ranks.device()) * (dist.get_rank() + 1)
        for index in order:
            values = self.layers[index](values).tanh()
        return values.square().mean()


def _job(stage, muon=False, **options):
    module = _Branches().to(ranks.device())
    matrices = [layer.weight for layer in module.layers[:2]] if muon else []
    others = [param for param in module.parameters() if param not in set(matrices)]
    optimizers = [shardq8.AdamW8bit(others), *([shardq8.Muon8bit(matrices)] if muon else [])]
    if stage < 3:
        options["bucket_cap_mb"] = 0.017
    return shardq8.shard(module, optimizers, stage, **options)


def _step(model, optimizers, order=range(4)):
    model(list(order)).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def _connects_at_set_up(folder, stage, options):
    group = dist.new_group(timeout=timedelta(seconds=77))  # whose connections are all still to open
    before = len(pretend_gpu.communicators())
    model, optimizers = _job(stage, process_group=group, **options)
    assert {each.timeout.seconds for each in pretend_gpu.communicators()[before - 1 :]} == {77}
    with pretend_gpu.watch() as seen:
        _step(model, optimizers)
        for layout, background in (("single", False), ("sharded", False), ("sharded", True)):
            shardq8.save(folder / layout, model, optimizers, layout, background=background)
            shardq8.load(folder / layout, model, optimizers)
        with shardq8.moments(optimizers[0], optimizers[0].param_groups[0]["params"][0]):
            pass
    assert not seen.connections, options


def _launches_in_one_order(options):
    """Each rank uses other layers, in another order, so its buckets fill at other moments."""
    model, optimizers = _job(2, shard_size=2, **options)
    chance = random.Random(dist.get_rank())
    made = {each.number for each in pretend_gpu.communicators()}
    with pretend_gpu.watch() as seen:
        for _ in range(3):
            _step(model, optimizers, chance.sample(range(4), chance.randint(2, 4)))
    assert len(made & set(seen.launch_order)) == 3
    # A rank whose shard is empty skips a collective, together with its replicas.
    orders = Group(home=ranks.device()).everyones(seen.launch_order)
    across = max(seen.launch_order)
    assert orders[:2] == orders[2:]
    assert [n for n in orders[0] if n != across] == [n for n in orders[1] if n != across]


def _on_four_gpus(folder):
    for stage, options in (
        (1, {}),
        (2, {"compress": True}),
        (3, {"muon": True}),
        (1, {"shard_size": 2}),
        (2, {"shard_size": 2, "compress": True, "muon": True}),
        (3, {"shard_size": 2, "muon": True}),
    ):
        os.environ.pop("NCCL_LAUNCH_ORDER_IMPLICIT", None)
        _connects_at_set_up(folder, stage, options)
        overlaps_groups = "shard_size" in options or "compress" in options
        assert ("NCCL_LAUNCH_ORDER_IMPLICIT" in os.environ) == overlaps_groups
    for options in ({"muon": True}, {"compress": True, "step_in_backward": True}):
        _launches_in_one_order(options)


@pytest.mark.nccl
@on_pretend_gpus
def test_connections_and_the_order_of_launches(tmp_path):
    ranks.run(_on_four_gpus, 4, tmp_path, transport="nccl", timeout=300)


def _builds_slowly():
    module = mlp(8, 8)
    with (
        mock.patch.object(side_group, "_PATIENCE_IF_UNASKED", timedelta(seconds=1.5)),
        mock.patch.object(ModelEngine, "_announce", side_effect=lambda *_: time.sleep(2)),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", ".*GLOO_SOCKET_IFNAME")
        shardq8.shard(module, torch.optim.AdamW(module.parameters()))


def test_a_slow_build_on_rank_0_is_not_taken_for_a_failure_of_gloo():
    ranks.run(_builds_slowly, 2)


def _with_gloo_beside_nccl(folder):
    group = dist.new_group(backend="cpu:gloo,cuda:nccl")
    job = functools.partial(_job, 2, process_group=group, shard_size=1, compress=True)
    (model, optimizers), (again, its_optimizers) = job(), job()
    with pretend_gpu.watch() as seen:
        _step(model, optimizers)
        shardq8.save(folder / "ckpt", model, optimizers)
        shardq8.load(folder / "ckpt", again, its_optimizers)
    assert seen.collectives
    assert not seen.connections
    _step(model, optimizers)
    _step(again, its_optimizers)
    assert all(map(torch.equal, model.parameters(), again.parameters()))


@pytest.mark.nccl
@on_pretend_gpus
def test_with_gloo_beside_nccl(tmp_path):
    ranks.run(_with_gloo_beside_nccl, 2, tmp_path, transport="nccl")
