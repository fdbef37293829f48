"""`compress` follows the uncompressed run closely, with identical replicas and exact resumes."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from benchmarks import measure
from tests import ranks
from tests.models import Awkward, assert_identical


def _flat(module):
    return torch.cat([param.detach().flatten().double().cpu() for param in module.parameters()])


def _sharded(module, cls=torch.optim.AdamW, **options):
    options = {"compress": True, "bucket_cap_mb": 0.03, **options}
    return shardq8.shard(module, cls(module.parameters(), lr=0.05), 2, **options)


def _train(model, optimizer, steps, clip=True):
    for step in steps:
        for micro_batch in range(2):
            model(100 * step + 10 * micro_batch + dist.get_rank()).backward()
        if clip:
            optimizer.clip_grad_norm_(10.0)
        optimizer.step()
        optimizer.zero_grad()


def _follows(path, dtype, limit, **options):
    torch.manual_seed(0)
    start = Awkward(dtype)
    exact, module, resumed = (copy.deepcopy(start) for _ in range(3))
    _train(*_sharded(exact, compress=False, **options), range(3))
    model, optimizer = _sharded(module, **options)
    _train(model, optimizer, range(2))
    shardq8.save(path, model, optimizer, "sharded")
    _train(model, optimizer, [2])
    ranks.assert_same_on_all_ranks(module.parameters())
    error = (_flat(module) - _flat(exact)).norm() / (_flat(exact) - _flat(start)).norm()
    assert 0 < error < limit, options
    assert_identical(module.frozen, start.frozen)
    assert [p.stride() for p in module.parameters()] == [p.stride() for p in start.parameters()]

    model, optimizer = _sharded(resumed, **options)
    shardq8.load(path, model, optimizer)
    _train(model, optimizer, [2])
    assert_identical(resumed.state_dict(), module.state_dict())


def _variants(path):
    _follows(path, torch.float32, 0.015, cls=torch.optim.SGD)
    # Adam's first steps are close to signs, and the smallest gradients may change theirs.
    _follows(path, torch.float32, 0.1, offload=True)
    _follows(path, torch.bfloat16, 0.1, master_weights=True)
    _follows(path, torch.float32, 0.1, codec="lattice4")


@pytest.mark.parametrize(("transport", "size"), [("gloo", 2), ("strict", 3)])
def test_it_follows_the_uncompressed_run_and_resumes_exactly(transport, size, tmp_path):
    ranks.run(_variants, size, tmp_path / "ckpt", transport=transport)


@pytest.mark.nccl
def test_it_follows_the_uncompressed_run_and_resumes_exactly_on_gpus(tmp_path):
    ranks.run(_variants, 2, tmp_path / "ckpt", transport="nccl")


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rows = nn.Embedding(400, 24)
        self.to(ranks.device())

    def forward(self, poison=None):
        picked = self.rows(torch.tensor([dist.get_rank(), 399], device=ranks.device()))
        loss = (picked * torch.arange(1.0, 25, device=ranks.device())).sum()
        if poison is not None and dist.get_rank() == 1:
            loss = loss + self.rows.weight[0, 5] * poison
        return loss


def _zeros_and_overflows(options):
    untouched, before = slice(dist.get_world_size(), 399), Table().rows.weight.detach()
    model, optimizer = _sharded(module := Table(), torch.optim.Adam, **options)
    model(torch.inf).backward()
    assert not module.rows.weight.grad.full_tensor()[untouched].any()
    optimizer.step()
    weights = module.rows.weight.detach()
    assert_identical(weights[untouched], before[untouched])
    assert (~weights.isfinite()).nonzero().tolist() == [[0, 5]]
    torch.testing.assert_close(weights[0, 6:], before[0, 6:] - 0.05, rtol=0, atol=1e-3)

    model, optimizer = _sharded(module := Table(), skip_nonfinite=True, **options)
    model(torch.nan).backward()
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_identical(module.rows.weight, before)

    model, optimizer = _sharded(module := Table(), **options)
    scaler = torch.amp.GradScaler(ranks.device().type, init_scale=8)
    scaler.scale(model(torch.inf)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 4
    assert_identical(module.rows.weight, before)


def _in_each_grouping():
    for options in ({}, {"shard_size": 1}):
        _zeros_and_overflows(options)


def test_zeros_stay_zeros_and_an_overflow_is_seen_and_contained(on_devices):
    on_devices(_in_each_grouping, 2)


def _beside_muon():
    results = []
    for compress in (False, True):
        torch.manual_seed(0)
        module = Awkward()
        optimizers = [torch.optim.Muon([module.huge]), torch.optim.AdamW([module.transposed])]
        warns = pytest.warns(UserWarning, match="leaves Muon's matrices uncompressed")
        with warns if compress and not dist.get_rank() else contextlib.nullcontext():
            model, _ = shardq8.shard(module, optimizers, 2, compress=compress)
        model(dist.get_rank()).backward()
        for optimizer in optimizers:
            optimizer.step()
        ranks.assert_same_on_all_ranks(module.parameters())
        results.append(module)
    assert_identical(*(each.huge for each in results))
    assert not torch.equal(*(each.transposed for each in results))


def _bytes_over_ddps(dtype):
    sent = []
    for compress in (False, True):
        module = nn.Sequential(*(nn.Linear(512, 512) for _ in range(2))).to(dtype)
        if compress:
            model, optimizer = _sharded(module, bucket_cap_mb=None)
        else:
            model, optimizer = nn.parallel.DistributedDataParallel(module), None
        for _ in range(3):  # the last is a steady step
            dist.barrier()
            before = measure.bytes_written()
            model(torch.ones(512, dtype=dtype)).sum().backward()
            if optimizer:
                optimizer.step()
            dist.barrier()
        sent.append(measure.bytes_written() - before)
    return sent[1] / sent[0]


def _traffic():
    _beside_muon()
    assert 0.25 < _bytes_over_ddps(torch.float32) <= 0.28
    assert 0.5 < _bytes_over_ddps(torch.bfloat16) <= 0.55


def test_it_sends_a_quarter_of_ddps_bytes_and_leaves_muon_exact():
    ranks.run(_traffic, 2)
