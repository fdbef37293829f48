"""Plain training loops at both stages, against one process that sees every rank's batch."""

import contextlib
import copy
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardq8
from tests.models import mlp
from tests.ranks import assert_same_on_all_ranks, device

pytestmark = pytest.mark.keeps_ranks
both_stages = pytest.mark.parametrize("stage", [1, 2])


class Pair:
    """A sharded model, and its twin in one process."""

    def __init__(self, module, stage, params=nn.Module.parameters, **options):
        self.module, self.twin = module.to(device()), copy.deepcopy(module)
        # With a large eps Adam's update depends on the gradient's scale, so a wrong one shows.
        ours, self.reference = (
            torch.optim.AdamW(params(each), lr=0.05, eps=0.1) for each in (module, self.twin)
        )
        options = {"codec": "fp32", "bucket_cap_mb": 0.01, **options}
        self.model, self.optimizer = shardq8.shard(module, ours, stage, **options)

    def backward(self, *arguments_by_rank, scale=1.0):
        size = dist.get_world_size()
        inputs = torch.randn(size, 4, 64).to(device())
        for rank in range(size):
            extra = arguments_by_rank[rank : rank + 1]
            (self.twin(inputs[rank], *extra).square().mean() / size).backward()
            if rank == dist.get_rank():
                (self.model(inputs[rank], *extra).square().mean() * scale).backward()

    def step(self, **zeroing):
        for optimizer in (self.optimizer, self.reference):
            optimizer.step()
            optimizer.zero_grad(**zeroing)
        self.check()

    def check(self):
        torch.testing.assert_close(
            self.module.state_dict(), self.twin.state_dict(), rtol=0, atol=2e-6
        )
        assert_same_on_all_ranks(self.module.parameters())


def _accumulate(stage):
    pair = Pair(mlp(64, 70, 90, 3), stage)
    for pattern in ([1], [1, 1], [0, 0, 1], [1, 0, 1]):
        for set_to_none in (True, False):
            for sync in pattern:
                with contextlib.nullcontext() if sync else pair.model.no_sync():
                    pair.backward()
            pair.step(set_to_none=set_to_none)
    pair.backward()
    pair.model.zero_grad()
    pair.twin.zero_grad()
    pair.backward()
    pair.step()


@both_stages
def test_accumulation_and_zeroing(on_each_transport, stage):
    on_each_transport(_accumulate, 3, stage)


def _swap_grad_data():
    pair = Pair(mlp(64, 70, 3), 1)
    for set_to_none in (True, True, False, False, True):
        pair.backward()
        for param in (*pair.module.parameters(), *pair.twin.parameters()):
            param.grad.data = param.grad.data.clamp(-0.01, 0.01)
        pair.step(set_to_none=set_to_none)


def test_assigning_to_grad_data_at_stage_1_spoils_no_later_gradient(on_ranks):
    on_ranks(_swap_grad_data, 2)


def _halve(param):
    param.grad.mul_(0.5)


def _later_hooks():
    for options in ({}, {"step_in_backward": True}):
        # The weight of the last layer fills a bucket, and its gradient comes first.
        pair = Pair(nn.Sequential(mlp(64, 70, 90), nn.Linear(90, 90, bias=False)), 2, **options)
        for step in range(3):
            for param in pair.module.parameters() if step < 2 else ():
                param.register_post_accumulate_grad_hook(_halve)
            for param in pair.twin.parameters() if step < 2 else ():
                param.register_hook(lambda grad: grad / 2)
            pair.backward()
            pair.step()


def test_a_hook_that_is_added_later_changes_the_local_gradient(on_devices):
    on_devices(_later_hooks, 2)


def _clip(stage):
    pair = Pair(mlp(64, 70, 3), stage)
    ours, theirs = list(pair.module.parameters()), list(pair.twin.parameters())
    for order in (2.0, 1.0, float("inf")):
        pair.backward()
        expected = nn.utils.clip_grad_norm_(theirs, 0.02, order)
        assert expected > 0.02
        torch.testing.assert_close(pair.optimizer.grad_norm(order), expected)
        torch.testing.assert_close(pair.optimizer.clip_grad_norm_(0.02, order), expected)
        pair.step()
    for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
        for foreach in (False, None):
            pair.backward()
            torch.testing.assert_close(*(clip(p, 0.01, foreach=foreach) for p in (ours, theirs)))
            pair.step()
    pair.backward()
    for param, twin in zip(ours, theirs, strict=True):
        param.grad.data.div_(-4)
        twin.grad /= -4
        if dist.get_rank() == 0:  # this needs no other rank
            torch.testing.assert_close(param.grad.norm(), twin.grad.norm())
    pair.step()


@both_stages
def test_clipping_and_norms(on_ranks, stage):
    on_ranks(_clip, 2, stage)


def _scaler(stage, fused):
    pair = Pair(mlp(64, 70, 3), stage)
    if fused:
        optimizer = shardq8.AdamW8bit(pair.module.parameters(), 0.05, eps=0.1, fused=True)
        pair.model, pair.optimizer = shardq8.shard(pair.module, optimizer, stage, codec="fp32")
    weight = pair.module[0].weight
    scaler = torch.amp.GradScaler(weight.device.type, init_scale=1024)
    for overflow in (False, True, False):
        spike = torch.zeros_like(weight)
        spike[-1, -1] = torch.inf if overflow and dist.get_rank() == 0 else 0
        hook = weight.register_hook(spike.add)
        pair.backward(scale=scaler.scale(weight.new_ones(())))
        hook.remove()
        scaler.step(pair.optimizer)
        scaler.update()
        if not overflow:
            pair.reference.step()
        pair.optimizer.zero_grad()
        pair.reference.zero_grad()
        pair.check()
    assert scaler.get_scale() == 512


@both_stages
@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_on_one_rank_skips_the_step_on_all(on_ranks, stage, fused):
    on_ranks(_scaler, 2, stage, fused)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 2)  # registered first, used last
        self.layers = nn.ModuleDict({name: nn.Linear(64, 64) for name in "abc"})

    def forward(self, x, names):
        for name in names:
            x = self.layers[name](x).tanh()
        return self.head(x)


def _unused(stage):
    pair = Pair(Branches(), stage, find_unused_parameters=True)
    for used in (("a", "a"), ("a", "b"), ("", "b"), ("ca", "ac"), ("b", ""), ("aa", "abc")):
        pair.backward(*used)
        for name, layer in pair.module.layers.items():
            assert (layer.weight.grad is None) == (name not in "".join(used))
        pair.step()
    with pair.model.no_sync():
        pair.backward("a", "")
    pair.backward("b", "b")
    pair.step()


@both_stages
def test_parameters_unused_on_some_or_all_ranks(on_each_transport, stage):
    on_each_transport(_unused, 2, stage)


def _unused_only_later(seed):
    """On a GPU, a rank that made every gradient does not hear what the others did."""
    chance, size = random.Random(seed), dist.get_world_size()
    pair = Pair(Branches(), 2)
    for step in range(12):
        used = ["".join(chance.sample("abc", chance.randint(0, 3))) for _ in range(size)]
        for rank in range(size) if step < 2 else chance.sample(range(size), int(step < 8)):
            used[rank] = "abc"
        pair.backward(*used)
        for name, layer in pair.module.layers.items():
            assert (layer.weight.grad is None) == (name not in "".join(used))
        norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.1) for m in (pair.module, pair.twin)]
        torch.testing.assert_close(*norms)
        pair.step()


def test_parameters_that_fall_out_of_use_after_regular_passes(on_devices):
    on_devices(_unused_only_later, 3, 0)


def _unfreeze(stage):
    module = mlp(64, 70, 70, 3)
    module[0].requires_grad_(False)
    module[2].requires_grad_(False)
    pair = Pair(module, stage, lambda each: each[2:].parameters())
    calls = []
    pair.model.register_forward_hook(lambda *_: calls.append(1))
    for step in range(5):
        for each, optimizer in ((module, pair.optimizer), (pair.twin, pair.reference)):
            if step == 1:
                each[2].requires_grad_(True)
            if step == 2:
                each[0].requires_grad_(True)
                optimizer.add_param_group({"params": each[0].parameters(), "lr": 0.01})
            if step == 3:
                each[4].requires_grad_(False)
        with pair.model.no_sync():
            pair.backward()
        pair.backward()
        pair.step()
    assert len(calls) == 10


@both_stages
def test_freezing_and_unfreezing_later(on_ranks, stage):
    on_ranks(_unfreeze, 2, stage)


def _outside_the_optimizer(stage):
    pair = Pair(mlp(64, 70, 3), stage, lambda each: each[0].parameters())
    pair.backward()
    norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.01) for m in (pair.module, pair.twin)]
    torch.testing.assert_close(*norms)
    pair.step()


@both_stages
def test_a_trainable_parameter_that_no_optimizer_steps_is_reduced_too(on_ranks, stage):
    on_ranks(_outside_the_optimizer, 2, stage)


class Recomputed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.reused, self.last = (nn.Linear(64, 64) for _ in range(3))
        self.reentrant = reentrant

    def forward(self, x):
        x = self.first(x)
        for layer in (self.reused, self.reused, self.last):
            x = checkpoint(layer, x.tanh(), use_reentrant=self.reentrant)
        return x


def _recompute(stage, reentrant):
    # DDP itself needs the hint when a hook fires twice.
    pair = Pair(Recomputed(reentrant), stage, static_graph=reentrant)
    for _ in range(3):
        pair.backward()
        pair.step()


@both_stages
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_with_a_reused_weight(on_ranks, stage, reentrant):
    on_ranks(_recompute, 2, stage, reentrant)


def _recompute_only_later(everywhere):
    pair = Pair(Recomputed(reentrant=False), 2)
    for step in range(4):
        pair.module.reentrant = step >= 2 and (everywhere or dist.get_rank() == 0)
        pair.backward()
        pair.step()


@pytest.mark.parametrize("everywhere", [True, False])
def test_reentrant_checkpointing_that_begins_after_regular_passes(on_devices, everywhere):
    on_devices(_recompute_only_later, 2, everywhere)


def _buffers(stage):
    torch.manual_seed(dist.get_rank())
    module = nn.Sequential(nn.Linear(64, 70), nn.BatchNorm1d(70)).to(device())
    plain = nn.parallel.DistributedDataParallel(copy.deepcopy(module))
    model, optimizer = shardq8.shard(module, torch.optim.AdamW(module.parameters(), lr=0), stage)
    for _ in range(3):
        inputs = torch.randn(8, 64).to(device())
        for each in (plain, model):
            each(inputs).sum().backward()
        optimizer.step()
    torch.testing.assert_close(module.state_dict(), plain.module.state_dict())


@both_stages
def test_first_weights_and_buffers_follow_rank_zero_as_under_ddp(on_ranks, stage):
    on_ranks(_buffers, 2, stage)


def _freed_as_they_go():
    module = nn.Sequential(*[nn.Linear(64, 64, bias=False) for _ in range(12)]).to(device())
    optimizer = torch.optim.AdamW(module.parameters())
    whole, most_alive = [], 0

    def watch(param):
        nonlocal most_alive
        whole.append(weakref.ref(param.grad))
        most_alive = max(most_alive, sum(ref() is not None for ref in whole))

    for param in module.parameters():
        param.register_post_accumulate_grad_hook(watch)
    model, _ = shardq8.shard(module, optimizer, 2, bucket_cap_mb=2 * 64 * 64 * 4 / 2**20)
    model(torch.randn(4, 64).to(device())).sum().backward()
    travelling = 2 if device().type == "cuda" else 1  # NCCL has no buffers, and reads them in place
    assert 2 <= most_alive <= 2 * (1 + travelling), "one bucket fills while others travel"
    assert sum(param.grad.shard.values.numel() for param in module.parameters()) == 6 * 64 * 64


def test_stage_2_frees_gradients_during_backward(on_each_transport):
    on_each_transport(_freed_as_they_go, 2)


def _unwritten_zeros():
    module = mlp(64, 70)
    model, _ = shardq8.shard(module, torch.optim.AdamW(module.parameters()), 2)
    model.module[0].weight.sgn().sum().backward()
    assert module[0].weight.grad.full_tensor().count_nonzero() == 0


def test_stage_2_reduces_a_gradient_that_has_no_memory(on_ranks):
    on_ranks(_unwritten_zeros, 2)


def _failed_backward():
    pair = Pair(mlp(64, 70, 90, 3), 2)
    hook = pair.module[0].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pair.model(torch.randn(4, 64).to(device())).sum().backward()
    hook.remove()
    with pytest.raises(RuntimeError, match="did not finish|assigned by hand"):
        pair.optimizer.step()
    pair.optimizer.zero_grad()
    pair.backward()
    pair.step()


def test_stage_2_goes_on_after_a_backward_pass_that_failed_on_every_rank(on_each_transport):
    on_each_transport(_failed_backward, 2)
