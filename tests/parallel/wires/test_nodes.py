"""Across nodes, `compress` sends one 8-bit copy from each, and trains as it does within one."""

import contextlib
import copy
import os
import random
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from benchmarks import sockets
from shardq8.comm import hybrid, nodes
from shardq8.comm.group import Group
from shardq8.config import Config
from shardq8.parallel.wires import compressed
from tests import pretend_gpu, ranks
from tests.models import Awkward, assert_identical

pytestmark = pytest.mark.keeps_ranks
SIZE = 4
PACKET_BYTES = 1.0625  # for each element


def _sharded(module, layout, optimizers=None, **options):
    """`layout` has a letter for each rank, which names its node."""
    options = {"compress": True, "bucket_cap_mb": 0.03, **options}
    optimizers = optimizers or [torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9)]
    with mock.patch.dict(os.environ, GROUP_RANK=layout[dist.get_rank()]):
        return shardq8.shard(module, optimizers, 2, **options)


def _train(model, optimizers, steps, accumulates=True):
    for step in steps:
        for micro_batch in range(1 + accumulates):
            model(100 * step + 10 * micro_batch + dist.get_rank()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def _flat(module):
    return torch.cat([param.detach().flatten().double().cpu() for param in module.parameters()])


def _error_against_one_process(start, module, members, steps):
    """The error of the weights' whole change, against torch's SGD on the ranks' mean loss."""
    exact = copy.deepcopy(start).cpu()
    optimizer = torch.optim.SGD(exact.parameters(), lr=0.05, momentum=0.9)
    for step in range(steps):
        seeds = [100 * step + 10 * micro_batch + r for micro_batch in range(2) for r in members]
        (sum(map(exact, seeds)) / len(members)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return (_flat(module) - _flat(exact)).norm() / (_flat(exact) - _flat(start)).norm()


def _follows_and_resumes(path, layout, shard_size):
    start = Awkward()
    module, resumed = copy.deepcopy(start), copy.deepcopy(start)
    model, optimizers = _sharded(module, layout, shard_size=shard_size)
    _train(model, optimizers, [0])
    shardq8.save(path, model, optimizers, "sharded")
    _train(model, optimizers, [1])
    ranks.assert_same_on_all_ranks(module.parameters())
    assert 0 < _error_against_one_process(start, module, range(SIZE), 2) < 0.02
    assert_identical(module.frozen, start.frozen)

    model, optimizers = _sharded(resumed, layout, shard_size=shard_size)
    shardq8.load(path, model, optimizers)
    _train(model, optimizers, [1])
    assert_identical(resumed.state_dict(), module.state_dict())


@pytest.mark.parametrize(
    ("layout", "shard_size", "transport"),
    [
        ("abaa", 1, "gloo"),
        ("aaab", 2, "gloo"),
        pytest.param("abaa", None, "nccl", marks=pytest.mark.nccl),
    ],
)
def test_it_follows_one_process_and_resumes(run_ranks, tmp_path, layout, shard_size, transport):
    run_ranks(_follows_and_resumes, SIZE, tmp_path / "c", layout, shard_size, transport=transport)


def _bytes_between_nodes(layout, **options):
    """Returns what all nodes send each other in a step, for each parameter."""
    module = nn.Linear(768, 512, bias=False).bfloat16()
    model, (optimizer,) = _sharded(module, layout, bucket_cap_mb=None, **options)

    def step():
        model(torch.ones(768, dtype=torch.bfloat16)).sum().backward()
        optimizer.step()
        module.state_dict()  # which waits for any weight that is on its way

    step()
    sent = sockets.crossing(sockets.bytes_sent(step), list(map(ord, layout)))
    return sent / module.weight.numel()


def _traffic():
    cases = [("aabb", None), ("aabb", 1), ("aabb", 2), ("abcd", 2), ("abab", None), ("abcb", 1)]
    for layout, shard_size in cases:
        # Each element goes to its owner from each other node, and comes back to each.
        least = 2 * (len(set(layout)) - 1) * PACKET_BYTES
        found = _bytes_between_nodes(layout, shard_size=shard_size)
        assert found == pytest.approx(least, rel=0.03), (layout, shard_size)
    # The changes then return by a ring, in which two links cross, with three of four lanes each.
    found = _bytes_between_nodes("aabb", overlap_step=True)
    assert found == pytest.approx((1 + 2 * 3 / 4) * PACKET_BYTES, rel=0.03)


def test_each_node_sends_one_copy_whatever_the_shard_size(run_ranks):
    run_ranks(_traffic, SIZE)


def _same_bits_with_other_options():
    results = []
    for options in ({}, {"step_in_backward": True}, {"overlap_step": True}):
        torch.manual_seed(0)
        module = Awkward(torch.bfloat16)
        optimizer = shardq8.AdamW8bit(module.parameters(), lr=0.05, master_weights=True)
        model, _ = _sharded(module, "aabb", [optimizer], **options)
        _train(model, [optimizer], range(2), accumulates=False)
        results.append(copy.deepcopy(module.state_dict()))
        assert_identical(results[-1], results[0])
    ranks.assert_same_on_all_ranks(results[0].values())


def test_stepping_sooner_or_overlapping_changes_no_bit(on_devices):
    on_devices(_same_bits_with_other_options, SIZE)


class _Layers(nn.Module):
    """Its loss is linear, and gives the chosen weights a gradient that depends on the rank."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(64, 80, dtype=dtype) for _ in range(5))
        self.to(ranks.device())

    def forward(self, chosen, gradient):
        return sum((self.weights[at].float() * gradient).sum() for at in chosen)


def _means(layout, shard_size):
    rank, module = dist.get_rank(), _Layers(torch.float16)
    model, _ = _sharded(module, layout, shard_size=shard_size, bucket_cap_mb=0.02)
    gradient = torch.full((64, 80), 60_000.0, device=ranks.device())  # two would overflow
    gradient[3] = 0
    gradient[5, 7] = torch.inf if rank == 1 else 60_000.0
    model([0, 1 + rank % 2, *[3] * (rank == 3)], gradient).backward()
    assert module.weights[4].grad is None
    for weight, users in zip(module.weights, (4, 2, 2, 1), strict=False):
        expected = torch.full((64, 80), 60_000.0 * users / SIZE)
        expected[3] = 0
        if weight is module.weights[0] or weight is module.weights[2]:
            expected[5, 7] = torch.nan
        found = weight.grad.full_tensor().float().cpu()
        torch.testing.assert_close(found, expected, rtol=0.03, atol=0, equal_nan=True)


@pytest.mark.parametrize(("layout", "shard_size"), [("aaba", None), ("aabb", 1)])
def test_unused_weights_zeros_and_overflows_in_float16(on_devices, layout, shard_size):
    on_devices(_means, SIZE, layout, shard_size)


def _in_a_group_of_some_ranks():
    members = [0, 2, 3]
    group = dist.new_group(members)
    if dist.get_rank() not in members:
        return None
    start = Awkward()
    module = copy.deepcopy(start)
    _train(*_sharded(module, "a-ba", process_group=group), range(2))
    assert 0 < _error_against_one_process(start, module, members, 2) < 0.02
    return _flat(module)


def test_a_process_group_of_some_ranks():
    first, _, *others = ranks.run(_in_a_group_of_some_ranks, SIZE)
    assert_identical(others, [first, first])


def _with_relays_in_groups(layout, shard_size):
    start = Awkward()
    module = copy.deepcopy(start)
    _train(*_sharded(module, layout, shard_size=shard_size), range(2))
    ranks.assert_same_on_all_ranks(module.parameters())
    assert 0 < _error_against_one_process(start, module, range(len(layout)), 2) < 0.02


def _on_six_ranks():
    _with_relays_in_groups("aaaabb", 2)  # between the replicas
    _with_relays_in_groups("aabccc", 3)  # within the groups, of which one is a node


def test_relays_within_the_groups_or_between_them():
    ranks.run(_on_six_ranks, 6)


def _yields_with_and_without_gradients(layout):
    module, groups = _Layers(), hybrid.split(Group(home=ranks.device()), 1)
    with mock.patch.dict(os.environ, GROUP_RANK=layout[dist.get_rank()]):
        _, between = compressed.set_up(module, Config(2, compress=True), groups, lambda _: None)
    weight = module.weights[0]
    busy = compressed.mean_of_replicas(between, [weight.detach().flatten()], [(weight, 0)])
    assert len(list(busy)) == len(list(compressed.mean_of_replicas(between, [], [])))


@pytest.mark.parametrize("layout", ["aaaa", "abbb"])
def test_replicas_without_a_shard_take_as_many_turns_in_the_scheduler(on_devices, layout):
    on_devices(_yields_with_and_without_gradients, SIZE, layout)


def _on_gpus(layout, shard_size, options):
    """Each rank uses other weights, in another order, so its buckets fill at other moments."""
    group = dist.new_group(timeout=timedelta(seconds=77))  # whose connections are all still to open
    before, module = len(pretend_gpu.communicators()), _Layers()
    optimizers = [shardq8.Muon8bit(module.weights[:1]), shardq8.AdamW8bit(module.weights[1:])]
    warns = pytest.warns(UserWarning, match="Muon's matrices uncompressed")
    with contextlib.nullcontext() if dist.get_rank() else warns:
        options |= {"shard_size": shard_size, "process_group": group, "bucket_cap_mb": 0.02}
        model, _ = _sharded(module, layout, optimizers, **options)
    made = pretend_gpu.communicators()[before - 1 :]
    assert {each.timeout.seconds for each in made} == {77}

    def step(chosen):
        with pretend_gpu.watch() as seen:
            model(chosen, dist.get_rank() + 1.0).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert not seen.connections
        return seen

    step(range(5))
    assert not step(range(5)).waits
    order = step(random.Random(dist.get_rank()).sample(range(5), 5)).launch_order
    ranks.assert_same_on_all_ranks(module.parameters())
    return [number - before for number in order]


@pytest.mark.nccl
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPUs here are real")
@pytest.mark.parametrize(("shard_size", "options"), [(None, {"step_in_backward": True}), (1, {})])
def test_gpus_connect_at_set_up_never_wait_and_launch_in_one_order(run_ranks, shard_size, options):
    first, *others = run_ranks(_on_gpus, SIZE, "aabb", shard_size, options, transport="nccl")
    assert len(set(first)) == 2  # all ranks' communicator, and the node's
    assert others == [first] * 3


def _numbers(host_names, variables):
    rank = dist.get_rank()
    own = {name: values[rank] for name, values in variables.items()}
    with (
        mock.patch("socket.gethostname", return_value=host_names[rank]),
        mock.patch.dict(os.environ, own),
    ):
        return nodes.numbers_of(Group())


@pytest.mark.parametrize(
    ("host_names", "variables", "expected"),
    [
        ("hhhh", {}, [0, 0, 0, 0]),
        ("hhhh", {"GROUP_RANK": "1100"}, [0, 0, 1, 1]),  # two torchrun agents
        ("hhhh", {"NODE_RANK": "0001"}, [0, 0, 0, 1]),  # Lightning's launcher
        ("hihi", {"NODE_RANK": "0000"}, [0, 1, 0, 1]),  # srun, from a script that exports it once
    ],
)
def test_nodes_are_found_under_each_launcher(run_ranks, host_names, variables, expected):
    assert run_ranks(_numbers, SIZE, host_names, variables) == [expected] * SIZE


def test_every_lane_has_one_relay_in_each_node_and_both_ends_agree():
    chance = random.Random(0)
    for _ in range(200):
        size = chance.randint(2, 40)
        numbers = [chance.randrange(chance.randint(1, 6)) for _ in range(size)]
        by_node = [[r for r in range(size) if numbers[r] == number] for number in set(numbers)]
        views = {
            rank: nodes.Relays(
                SimpleNamespace(rank=rank, size=size),
                SimpleNamespace(rank=at, size=len(members)),
                by_node,
            )
            for members in by_node
            for at, rank in enumerate(members)
        }
        for owner, view in views.items():
            assert view.own_relays == [r for r in range(size) if owner in views[r].relayed]
            assert sorted(numbers[relay] for relay in view.own_relays) == sorted(set(numbers))
