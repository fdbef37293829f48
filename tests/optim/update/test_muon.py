"""Muon8bit in one process, against torch.optim.Muon."""

import copy

import pytest
import torch
from torch import nn

import shardq8
from shardq8 import CheckpointError, Muon8bit
from tests.kernels.emulator import emulated_cuda
from tests.models import assert_identical
from tests.optim import common
from tests.optim.common import (
    clones,
    next_update_error,
    params_of,
    set_grads,
    snapshot,
    through_a_file,
    train,
)


def matrices(dtype=torch.float32):
    """Wide, tall and strided with a short last block, and too small to quantize."""
    params = common.parameters([(32, 128), (35, 131), (6, 5)], dtype)
    params[1].data = params[1].data.t()
    return params


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "weight_decay": 0},
        {"adjust_lr_fn": "match_rms_adamw", "momentum": 0.8},
        {"ns_steps": 2, "ns_coefficients": (2.0, -1.5, 0.5), "lr": torch.tensor(2.0**-5)},
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "emulator", "reference"])
def test_fp32_state_follows_torch(backend, options):
    options = {"lr": 0.02} | options
    ours = Muon8bit(matrices(), **options, codec="fp32", backend=backend.replace("emulator", "cpu"))
    theirs = torch.optim.Muon(matrices(), **options)
    for step in range(4):
        if backend == "emulator":
            with emulated_cuda():
                error = next_update_error(ours, theirs, step)
        else:
            error = next_update_error(ours, theirs, step)
        # A last bit of the momentum can tip a bf16 number, which Newton-Schulz amplifies.
        assert error < (0.02 if backend == "reference" else 1e-4)
    for param, other in zip(params_of(ours), params_of(theirs), strict=True):
        torch.testing.assert_close(
            *(o.state[p]["momentum_buffer"] for o, p in ((ours, param), (theirs, other)))
        )


def test_it_converts_in_place_and_its_state_moves_both_ways():
    converted, plain = (train(torch.optim.Muon(matrices())) for _ in range(2))
    assert type(shardq8.convert(converted)) is Muon8bit
    assert next_update_error(converted, plain) < 0.08
    exported = torch.optim.Muon(clones(converted))
    exported.load_state_dict(through_a_file(shardq8.export_state_dict(converted.state_dict())))
    assert next_update_error(converted, exported, 101) < 0.02
    with pytest.raises(CheckpointError, match="rule"):
        converted.load_state_dict(train(torch.optim.SGD(matrices(), momentum=0.9)).state_dict())


@pytest.mark.parametrize("codec", ["lattice", "dynamic"])
def test_it_resumes_on_the_same_bits_from_a_byte_per_weight(codec):
    unbroken = train(Muon8bit(common.parameters([(32, 128)]), codec=codec))
    assert shardq8.state_size(unbroken).bytes <= 1.07 * 4096
    resumed = Muon8bit(clones(unbroken), codec=codec)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    others = resumed, copy.deepcopy(unbroken)
    expected = snapshot(train(unbroken, first=3))
    for other in others:
        assert_identical(snapshot(train(other, first=3)), expected)


def test_clipping_maximize_and_loss_scaling_change_the_gradient():
    ours = Muon8bit(matrices(), codec="fp32", maximize=True, capturable=True)
    set_grads(ours, 0)
    ours.grad_scale = torch.tensor(4.0)
    factor = -2.0 / ours.clip_grad_norm_(2.0) / 4
    ours.step()
    for param in params_of(ours):
        expected = 0.05 * factor * param.grad
        torch.testing.assert_close(
            ours.state[param]["momentum_buffer"], expected, atol=0, rtol=1e-5
        )
    theirs = torch.optim.Muon(matrices())
    for param, other in zip(params_of(theirs), params_of(ours), strict=True):
        param.grad = other.grad * factor
    theirs.step()
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=0, atol=2e-5)


def test_an_overflow_skips_the_whole_step():
    optimizer = train(Muon8bit(matrices(), skip_nonfinite=True))
    before = snapshot(optimizer)
    params_of(optimizer)[1].grad[3, 3] = torch.inf
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_identical(snapshot(optimizer) | {"shardq8": 0}, before | {"shardq8": 0})


@pytest.mark.parametrize(("options", "limit"), [({}, 0.1), ({"master_weights": True}, 0.01)])
def test_bf16_weights_make_fp32s_progress_on_tiny_updates(options, limit):
    def moved(make, dtype):
        weight = nn.Parameter(torch.ones(32, 128, dtype=dtype))
        optimizer = make([weight], lr=4e-3, weight_decay=0)
        grad = torch.randn(32, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
        for _ in range(100):
            weight.grad = grad.to(dtype)
            optimizer.step()
        return float(((1 - weight.detach().float()) * grad).sum())

    ours = moved(lambda *args, **kwargs: Muon8bit(*args, **kwargs, **options), torch.bfloat16)
    assert ours == pytest.approx(moved(torch.optim.Muon, torch.float32), rel=limit)


def test_what_it_cannot_step_is_refused_before_anything_changes():
    with pytest.raises(ValueError, match="only supports 2D.*'bias' is 1D.*AdamW"):
        Muon8bit(nn.Linear(3, 3).named_parameters())
    optimizer = train(Muon8bit(matrices()))
    with pytest.raises(ValueError, match="only supports 2D"):
        optimizer.add_param_group({"params": common.parameters([(2, 2, 2)])})
    optimizer.param_groups[0]["ns_steps"] = 100
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="less than 100"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_infinite_and_denormal_weights_decay_as_in_torch(backend, dtype):
    start = torch.ones(8, 8, dtype=dtype)
    start[0] = torch.tensor([-torch.inf, torch.inf, 0, 2.0**-130] * 2)
    ours, theirs = start.clone(), start.clone()
    settings = {"lr": 0.5, "weight_decay": 1.0}
    for weight in (ours, theirs):
        weight.grad = torch.eye(8, dtype=dtype).index_fill(0, torch.tensor(0), 0)
    shardq8.Muon8bit([ours], backend=backend, **settings).step()
    torch.optim.Muon([theirs], **settings).step()
    assert theirs[0, 3] == 2.0**-131
    assert torch.equal(ours[0], theirs[0])
