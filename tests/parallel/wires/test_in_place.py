"""On GPUs, parameters that divide evenly travel without a buffer, beside others that are packed."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from shardq8.parallel.engine import engine_of
from shardq8.parallel.wires import packed
from shardq8.parallel.wires.in_place import InPlaceWire
from tests import ranks
from tests.models import assert_identical

pytestmark = [pytest.mark.keeps_ranks, pytest.mark.nccl]


class Chosen(nn.Module):
    """Its gradients are given. All parameters but the last divide among two or three ranks."""

    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        tensors = torch.randn(96, 64), torch.randn(48, 128).t(), torch.randn(3, 32, 64)
        self.weights = nn.ParameterList(t.to(dtype) for t in (*tensors, torch.randn(5001)))
        self.to(ranks.device())

    def forward(self, grads):
        return sum((w * g).float().sum() for w, g in zip(self.weights, grads) if g is not None)  # noqa: B905


def _grads(module, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(w.shape, generator=generator, device="cpu").to(w) for w in module.weights]


def _sharded(dtype, stage=2):
    module = Chosen(dtype)
    model, optimizer = shardq8.shard(module, shardq8.AdamW8bit(module.parameters()), stage)
    wires = [wire for bucket in engine_of(module).buckets for wire in bucket.wires]
    assert sum(len(wire.members) for wire in wires if isinstance(wire, InPlaceWire)) == 3
    return module, model, optimizer


def _means_and_steps(dtype):
    size, rank = dist.get_world_size(), dist.get_rank()
    packed._LARGE_ELEMENTS = 1 << 12 if size == 3 else 1 << 21
    module, model, optimizer = _sharded(dtype)
    alone = copy.deepcopy(module)
    expected = shardq8.AdamW8bit(alone.parameters())
    for step in range(3):
        everyones = [_grads(module, 10 * step + each) for each in range(size)]
        everyones[0][2] = None  # rank 0 leaves one unused
        optimizer.zero_grad()
        model(everyones[rank]).backward()
        for at, (ours, theirs) in enumerate(zip(module.weights, alone.weights, strict=True)):
            mean = sum(each[at].double() for each in everyones if each[at] is not None) / size
            theirs.grad = ours.grad.full_tensor()
            error = (theirs.grad.double() - mean).norm() / mean.norm()
            scale = (theirs.grad.double() * mean).sum() / mean.square().sum()
            assert error < torch.finfo(dtype).eps
            assert abs(scale - 1) < 3e-4, "1/3 in bf16 would be 0.2% too large"
        optimizer.step()
        expected.step()
    assert_identical(module.state_dict(), alone.state_dict())


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_means_are_float64s_and_steps_are_those_of_one_process(run_ranks, size, dtype):
    run_ranks(_means_and_steps, size, dtype, transport="nccl")


def _near_the_largest_number():
    for dtype in (torch.float16, torch.bfloat16):
        module, model, _ = _sharded(dtype)
        large = 0.75 * torch.finfo(dtype).max
        model([torch.full_like(weight, large) for weight in module.weights]).backward()
        for weight in module.weights:
            torch.testing.assert_close(weight.grad.full_tensor(), torch.full_like(weight, large))


@pytest.mark.parametrize("size", [2, 3])
def test_a_16_bit_sum_does_not_overflow(run_ranks, size):
    run_ranks(_near_the_largest_number, size, transport="nccl")


def _kept_gradient():
    module, model, _ = _sharded(torch.float16)
    kept, grads = [], _grads(module, dist.get_rank())
    module.weights[0].register_post_accumulate_grad_hook(lambda param: kept.append(param.grad))
    model(grads).backward()
    assert_identical(kept, grads[:1])


def test_a_gradient_that_a_hook_keeps_is_not_divided(run_ranks):
    run_ranks(_kept_gradient, 2, transport="nccl")
