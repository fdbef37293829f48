"""With `master_weights`, stage 3 adds up the gradients of 16-bit weights in fp32."""

import contextlib
import copy
import itertools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from benchmarks import offload, shapes
from shardq8.optim.pinned import Slabs
from shardq8.parallel import host
from tests import ranks
from tests.parallel.fsdp import harness
from tests.parallel.fsdp.harness import WIDTH, batch, snapshot

pytestmark = pytest.mark.keeps_ranks


def _net(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 33), nn.Linear(33, 5)).to(ranks.device(), dtype)


def _sharded(dtype=torch.bfloat16, **options):
    net = _net(dtype)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    return shardq8.shard(net, optimizer, 3, **{"master_weights": True} | options)


def _loss(model, number, rank=None):
    inputs = batch(number, rank=rank).to(next(model.parameters()).dtype)
    return (model(inputs).float() - 1).square().mean()


def _flat(tensors):
    return torch.cat([each.flatten() for each in snapshot(list(tensors))]).double()


def _gradient(model):
    return _flat(param.grad for param in model.parameters())


def _dtypes(model):
    return {param.grad.dtype for param in model.parameters()}


def _in_float64(count, dtype=torch.bfloat16):
    """Returns the exact sum over micro-batches of the mean over ranks of 16-bit gradients."""
    net, size, total = _net(dtype), dist.get_world_size(), 0
    for number, rank in itertools.product(range(count), range(size)):
        total += _flat(torch.autograd.grad(_loss(net, number, rank), list(net.parameters())))
    return total / size


def _error(found, exact):
    return float((found - exact).norm() / exact.norm())


def errors_over_64_micro_batches(settings):
    harness.quieten()
    exact, errors = _in_float64(64), {}
    for name, (options, syncs) in settings.items():
        model, _ = _sharded(blocks=[], **options)
        for number in range(64):
            with contextlib.nullcontext() if syncs or number == 63 else model.no_sync():
                _loss(model, number).backward()
        errors[name] = _error(_gradient(model), exact)
    return errors


def test_64_micro_batches_add_up_as_in_float64(run_ranks):
    settings = {"16 bits": ({"master_weights": False}, True), "fp32": ({}, True)}
    errors = run_ranks(errors_over_64_micro_batches, 2, settings | {"no_sync": ({}, False)})[0]
    print(errors)  # for the manual, with pytest -rP
    assert errors["16 bits"] > 0.005
    assert errors["fp32"] < 0.0005
    assert errors["no_sync"] < 0.003, "the one sum that travels is rounded to 16 bits"


@pytest.mark.nccl
def test_64_offloaded_micro_batches_add_up_as_in_float64(run_ranks):
    settings = {"fp32": ({"offload": "all"}, True)}
    errors = run_ranks(errors_over_64_micro_batches, 1, settings, transport="nccl")[0]
    assert errors["fp32"] < 1e-6, "on one rank nothing is rounded on the way"


def _accumulate(model, count, scale=lambda loss: loss):
    for number in range(count):
        scale(_loss(model, number)).backward()


def _widens_only_for_a_second_gradient(**options):
    model, optimizer = _sharded(**options)
    for set_to_none in (False, True):
        _accumulate(model, 1)
        assert _dtypes(model) == {torch.bfloat16}
        optimizer.zero_grad(set_to_none)
    with model.no_sync():
        _loss(model, 0).backward()
    first = model.module[0].weight.grad
    alias, values = first.data, snapshot(first)
    _accumulate(model, 2)
    assert _dtypes(model) == {torch.float32}
    assert model.module[0].weight.grad is first
    assert snapshot(alias).isfinite().all()
    assert not options or snapshot(alias).equal(values), "its memory has been reused"
    for set_to_none, dtype in [(False, torch.float32), (True, torch.bfloat16)]:
        optimizer.zero_grad(set_to_none)
        _accumulate(model, 1)
        assert _dtypes(model) == {dtype}
        assert _error(_gradient(model), _in_float64(1)) < 0.004


def _clips_and_steps(**options):
    exact = _in_float64(3)
    for clip in ("torch", "ours"):
        model, optimizer = _sharded(**options)
        before = _flat(model.parameters())
        _accumulate(model, 3)
        summed = _gradient(model)
        with shardq8.gathered(model):
            assert _gradient(model).equal(summed)
        for param in model.parameters():
            param.grad = param.grad / 2
            param.grad *= 2
        assert _gradient(model).equal(summed)
        if clip == "torch":
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        else:
            norm = optimizer.clip_grad_norm_(1.0)
        assert float(norm) == pytest.approx(float(exact.norm()), rel=0.002)
        optimizer.step()
        expected = before - 0.5 * exact / exact.norm()
        torch.testing.assert_close(_flat(model.parameters()), expected, rtol=2**-8, atol=5e-4)


def _scales_the_loss(**options):
    model, optimizer = _sharded(torch.float16, **options)
    scaler = torch.GradScaler(ranks.device().type, init_scale=2.0**8)
    _accumulate(model, 3, scaler.scale)
    scaler.unscale_(optimizer)
    assert _error(_gradient(model), _in_float64(3, torch.float16)) < 0.002
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    before = _flat(model.parameters())
    _accumulate(model, 2, lambda loss: scaler.scale(loss * (1e9 if dist.get_rank() else 1)))
    scaler.step(optimizer)
    assert _flat(model.parameters()).equal(before)


def _follows_each_optimizer(**options):
    net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    first, second, third = net.to(ranks.device(), torch.bfloat16)
    groups = [{"params": first.parameters(), "master_weights": True}]
    ours = shardq8.SGD8bit([*groups, {"params": second.parameters()}], lr=0.1)
    theirs = torch.optim.Adadelta(third.parameters())
    model, _ = shardq8.shard(net, [ours, theirs], 3, **options)
    _accumulate(model, 2)
    assert [_dtypes(layer) for layer in net] == [{torch.float32}, *[{torch.bfloat16}] * 2]
    expected = float(_gradient(model).norm())
    assert float(nn.utils.clip_grad_norm_(net.parameters(), 1.0)) == pytest.approx(expected, 0.01)
    theirs.step()
    assert copy.deepcopy(net)[0].weight.dtype == torch.bfloat16


def _users_of_the_gradient():
    harness.quieten()
    for options in [{}, {"offload": "all"}][: 1 + (ranks.device().type == "cuda")]:
        _widens_only_for_a_second_gradient(**options)
        _clips_and_steps(**options)
        _scales_the_loss(**options)
        _follows_each_optimizer(**options)


def test_the_sum_acts_as_any_gradient(on_devices):
    on_devices(_users_of_the_gradient, 2)


def _refused_at_the_first_sum():
    harness.quieten()
    net = nn.Sequential(*(nn.Linear(256, 256, False, dtype=torch.bfloat16) for _ in range(2)))
    optimizer = shardq8.AdamW8bit(net.parameters(), master_weights=True)
    inputs = torch.ones(256, dtype=torch.bfloat16)
    with mock.patch.object(host, "memory_bytes", return_value=7 << 17):
        with pytest.raises(MemoryError, match=r"needs 1.00 MiB"):
            shardq8.shard(net, optimizer, 3, offload="all")
        host.memory_bytes.return_value = 9 << 17
        model, _ = shardq8.shard(net, optimizer, 3, offload="all")
        model(inputs).sum().backward()
        with pytest.raises(MemoryError, match=r"needs 1.25 MiB .* accumulated gradients are fp32"):
            model(inputs).sum().backward()
        optimizer.zero_grad()
        model(inputs).sum().backward()
        assert _dtypes(model) == {torch.bfloat16}


@pytest.mark.nccl
def test_a_host_too_small_for_the_sums_says_so_with_the_figure(run_ranks):
    run_ranks(_refused_at_the_first_sum, 1, transport="nccl")


@pytest.mark.parametrize("passes", [1, 2])
def test_the_sums_reuse_the_pinned_memory_of_the_16_bit_gradients(passes):
    found = ranks.run_hollow(offload.peaks, 8, shapes.llama_7b()[:10], "all", passes, True)
    assert found["formula"] <= found["host"] <= 1.1 * found["formula"]


def _grows_spans_at_random():
    chance, slabs = random.Random(0), Slabs(ranks.device(), 1 << 20)
    spans = [slabs.cut(chance.randint(1, 5000)) for _ in range(40)]
    for index in chance.choices(range(40), k=80):
        size = len(spans[index]) + chance.randint(1, 5000)
        spans[index] = slabs.cut(size, instead_of=spans[index])
        assert len(spans[index]) >= size
    tensors = [span.tensor([len(span)], torch.uint8).fill_(i) for i, span in enumerate(spans)]
    assert all((tensor == index).all() for index, tensor in enumerate(tensors))


@pytest.mark.nccl
def test_spans_that_grow_never_overlap(run_ranks):
    run_ranks(_grows_spans_at_random, 1, transport="nccl")
