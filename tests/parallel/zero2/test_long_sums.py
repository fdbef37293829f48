"""With master weights, a rank sums its shard of the gradients in fp32."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from tests import ranks

pytestmark = pytest.mark.keeps_ranks


class Linear(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = (4096, 20001, 7)
        self.weights = nn.ParameterList(torch.zeros(size, dtype=torch.bfloat16) for size in sizes)
        self.to(ranks.device())

    def forward(self, grads):
        return torch.cat(list(self.weights)).mul(grads).sum()


def _sharded(master_weights, stage=2, **options):
    module = Linear()
    optimizer = shardq8.SGD8bit(module.parameters(), lr=1.0, master_weights=master_weights)
    options |= {"bucket_cap_mb": 0.02} if stage == 2 else {}
    return module, *shardq8.shard(module, optimizer, stage, **options)


def _accumulate(model, passes):
    """Returns the exact sum. Ranks have the same gradients, so the wire rounds nothing."""
    generator = torch.Generator().manual_seed(0)
    every = torch.randn(passes, 24104, generator=generator, device="cpu").bfloat16()
    for number, grads in enumerate(every.to(ranks.device()), start=1):
        model.require_backward_grad_sync = number == passes
        model(grads).backward()
    return every.double().sum(0)


def _error_of_a_step(master_weights, options):
    """Returns the weights' error, over that of rounding the exact result to bf16 once."""
    module, model, optimizer = _sharded(master_weights, **options)
    exact = _accumulate(model, 64)
    if not options.get("step_in_backward"):
        assert {weight.grad.dtype for weight in module.weights} == {torch.bfloat16}
        norm = nn.utils.clip_grad_norm_(module.parameters(), 1e9)
        torch.testing.assert_close(float(norm), float(exact.norm()), rtol=0.01, atol=0)
    optimizer.step()
    moved = -torch.cat(list(module.weights)).detach().cpu().double()
    rounded = exact.bfloat16().double()
    return float((moved - exact).norm() / (rounded - exact).norm())


@pytest.mark.parametrize("options", [{}, {"shard_size": 1}, {"step_in_backward": True}], ids=str)
def test_64_micro_batches_lose_nothing(on_ranks, options):
    assert max(on_ranks(_error_of_a_step, 2, True, options)) < 1.001


def test_without_master_weights_the_sum_is_in_16_bits_as_under_ddp(run_ranks):
    assert min(run_ranks(_error_of_a_step, 2, False, {}, transport="direct")) > 4


def _bytes_held(set_to_none):
    module, model, optimizer = _sharded(True)
    held = []
    for passes in (1, 1, 2, 2):
        _accumulate(model, passes)
        held.append(torch.tensor(sum(weight.grad.shard.values.nbytes for weight in module.weights)))
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    held = torch.stack(held).to(ranks.device())
    dist.all_reduce(held)
    assert (held / 24104).tolist() == [2, 2, 4, 4]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_step_of_one_micro_batch_takes_no_more_memory(on_ranks, set_to_none):
    on_ranks(_bytes_held, 2, set_to_none)


def _alone_at_stage_3():
    module, model, optimizer = _sharded(True, stage=3)
    for _ in range(2):
        _accumulate(model, 1)
        assert {weight.grad.dtype for weight in module.weights} == {torch.bfloat16}
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    exact = _accumulate(model, 64)
    summed = torch.cat([weight.grad for weight in module.weights]).cpu().double()
    optimizer.step()
    return float((summed - exact).norm() / exact.norm())


def test_one_device_at_stage_3_sums_in_fp32_too(on_devices):
    assert on_devices(_alone_at_stage_3, 1)[0] < 5e-4
