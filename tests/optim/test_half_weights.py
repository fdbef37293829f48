"""bf16 and fp16 weights learn at rates far below their spacing."""

import pytest
import torch

import shardq8
from shardq8 import AdamW8bit
from shardq8.codecs.rounding import corrected
from tests.models import assert_identical
from tests.optim.common import clones, parameters, params_of, snapshot, through_a_file, train
from tests.optim.placement import common as engines
from tests.optim.placement.common import Weights

each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def progress(cls, dtype, weight_dtype=None, **options):
    """How far 300 steps move each weight, under gradients with a steady drift."""
    start = parameters([(8192,)], dtype)[0].detach()
    weight, generator = start.to(weight_dtype or dtype, copy=True), torch.Generator().manual_seed(1)
    optimizer = cls([weight], lr=1e-5, **options)
    for _ in range(300):
        weight.grad = (1 + torch.randn(8192, generator=generator)).to(dtype).to(weight.dtype)
        optimizer.step()
    return start.double() - weight.double(), optimizer


@each_half
def test_stochastic_rounding_makes_the_mean_progress_of_fp32(dtype):
    exact = float(progress(torch.optim.AdamW, dtype, torch.float64)[0].mean())
    assert float(progress(AdamW8bit, dtype)[0].mean()) == pytest.approx(exact, rel=0.02)
    assert progress(AdamW8bit, dtype, stochastic_rounding=False)[0].mean() < 0.1 * exact


@each_half
def test_correction_bits_give_the_precision_of_master_weights(dtype):
    (exact,) = params_of(progress(torch.optim.AdamW, dtype, torch.float64)[1])
    (plain,) = params_of(progress(torch.optim.AdamW, dtype, torch.float32)[1])
    optimizer = progress(AdamW8bit, dtype, codec="fp32", master_weights=True)[1]
    ((weight, state),) = optimizer.state.items()
    master = corrected(weight, state["weight_correction"])
    assert (master - exact).norm() <= 1.1 * (plain - exact).norm()
    assert ((weight - master).abs() <= (master.to(dtype) - master).abs()).all()


def test_correction_bits_cost_two_bytes_and_survive_a_file():
    def make(params, on=True):
        return AdamW8bit(params, master_weights=on)

    unbroken, plain = (train(make(parameters(dtype=torch.bfloat16), on)) for on in (True, False))
    count = sum(param.numel() for param in params_of(plain))
    assert shardq8.state_size(unbroken).bytes - shardq8.state_size(plain).bytes == 2 * count
    assert_identical(
        train(make(parameters())).state_dict()["state"],
        train(AdamW8bit(parameters())).state_dict()["state"],
    )

    resumed = make(clones(unbroken))
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    assert_identical(snapshot(train(resumed, first=3)), snapshot(train(unbroken, first=3)))

    # The option is the running program's choice.
    saved = plain.state_dict()
    plain.load_state_dict(unbroken.state_dict())
    unbroken.load_state_dict(saved)
    assert not any("weight_correction" in state for state in plain.state.values())
    assert not any(state["weight_correction"].any() for state in unbroken.state.values())


def test_weights_overwritten_by_hand_are_not_spoilt_by_old_corrections():
    optimizer = train(AdamW8bit(parameters(dtype=torch.bfloat16), master_weights=True))
    optimizer.param_groups[0]["lr"] = 0.0
    for param in params_of(optimizer):
        param.data.mul_(0)
    assert all(param.abs().max() < 1e-30 for param in params_of(train(optimizer, 1)))


def _rounds(weight, count, steps, restart, optimizer=None):
    """Adam moves by lr under a constant gradient: here a tenth of the weights' spacing."""
    for _ in range(count):
        if restart == "clear" and optimizer:
            optimizer.state.clear()
        else:
            optimizer = AdamW8bit([weight], torch.finfo(weight.dtype).eps / 10, weight_decay=0)
        for _ in range(steps):
            weight.grad = -torch.ones_like(weight)
            optimizer.step()
    return optimizer


@each_half
@pytest.mark.parametrize(("steps", "restart"), [(1, "new"), (3, "new"), (2, "clear")])
def test_fresh_state_every_few_steps_moves_every_weight_as_far_as_fp32(dtype, steps, restart):
    weight = torch.nn.Parameter(torch.ones(4096, dtype=dtype))
    _rounds(weight, 120 // steps, steps, restart)
    moved = (weight.double() - 1) / torch.finfo(dtype).eps
    assert moved.mean().item() == pytest.approx(12, abs=0.1)
    assert (moved - 12).abs().max() <= 4


@pytest.mark.parametrize("steps_after_loading", [0, 2])
def test_a_run_of_many_optimizers_resumes_to_the_same_bits(steps_after_loading):
    (weight,) = parameters([(5000,)], torch.bfloat16)
    unbroken = _rounds(weight, 3, 2, "new")
    resumed = AdamW8bit(clones(unbroken))
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    for optimizer in (unbroken, resumed):
        train(optimizer, steps_after_loading)
        _rounds(params_of(optimizer)[0], 2, 2, "new")
    assert_identical(params_of(resumed)[0], weight)


def _sharded_rounds(stage, path):
    """The state starts afresh at each of four steps, and the run is resumed after them."""

    def sharded(net):
        return shardq8.shard(net, AdamW8bit(net.parameters()), stage=stage)

    alone, net, resumed = (Weights({"wide": (13, 512)}, torch.bfloat16) for _ in range(3))
    for step in range(4):
        engines.train(alone, AdamW8bit(alone.parameters()), 1 + step // 3, first=step)
    model, optimizer = sharded(net)
    for step in range(4):
        optimizer.state.clear()
        engines.train(model, optimizer, 1, first=step)
    shardq8.save(path, model, optimizer, layout="sharded")
    model, optimizer = sharded(resumed)
    shardq8.load(path, model, optimizer)
    engines.train(model, optimizer, 1, first=4)
    assert_identical(engines.whole(resumed), engines.whole(alone))


def _at_every_stage(folder):
    for stage in (1, 2, 3):
        _sharded_rounds(stage, folder / str(stage))


def test_fresh_state_rounds_alike_on_any_number_of_ranks(on_devices, tmp_path):
    on_devices(_at_every_stage, 2, tmp_path)
