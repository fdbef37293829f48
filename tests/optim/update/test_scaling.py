"""Clipping, loss scaling and skipped steps."""

import copy
import warnings

import pytest
import torch
from torch import nn

import shardq8
from shardq8._compat import torch_private
from tests.models import assert_identical
from tests.optim.common import (
    assert_close_weights,
    each_rule,
    oracle,
    ours,
    params_of,
    set_grads,
    snapshot,
    through_a_file,
    train,
)


def backward(optimizer, step, scale=lambda loss: loss):
    generator = torch.Generator().manual_seed(step)
    terms = ((p * torch.randn(p.shape, generator=generator)).sum() for p in params_of(optimizer))
    scale(sum(terms)).backward()


def sgd_pair():
    """Unlike Adam, SGD shows any error in the gradients' scale."""
    return ours("sgd", lr=0.1, codec="fp32"), oracle("sgd", lr=0.1)


@each_rule
def test_the_kernel_clips_as_torch_does(rule):
    actual, expected = ours(rule, codec="fp32"), oracle(rule)
    for step, limit in enumerate([3.0, 1000.0, 50.0]):
        set_grads(actual, step)
        set_grads(expected, step)
        untouched = params_of(actual)[0].grad.clone()
        norm = actual.clip_grad_norm_(limit)
        assert norm == nn.utils.clip_grad_norm_(params_of(expected), limit)
        actual.step()
        expected.step()
        assert torch.equal(params_of(actual)[0].grad, untouched)
    assert_close_weights(actual, expected)


def test_a_second_clip_and_the_norm_see_the_first():
    actual, expected = sgd_pair()
    backward(actual, 0)
    backward(expected, 0)
    for limit in (10, 20, 5):
        norm = nn.utils.clip_grad_norm_(params_of(expected), limit)
        torch.testing.assert_close(actual.clip_grad_norm_(limit), norm)
    assert float(actual.grad_norm()) == pytest.approx(5)
    actual.step()
    expected.step()
    assert_close_weights(actual, expected)


def drop_one(optimizer):
    params_of(optimizer)[0].grad = None


def replace_one(optimizer):
    params_of(optimizer)[2].grad = torch.ones(30)


def module_zero_grad(optimizer):
    nn.ParameterList(params_of(optimizer)).zero_grad()
    backward(optimizer, 1)


def zero_in_place(optimizer):
    optimizer.zero_grad(set_to_none=False)
    backward(optimizer, 1)


def step_and_backward(optimizer):
    optimizer.step()
    zero_in_place(optimizer)


@pytest.mark.parametrize(
    "then", [drop_one, replace_one, module_zero_grad, zero_in_place, step_and_backward]
)
def test_a_factor_holds_only_for_the_gradients_it_was_measured_on(then):
    actual, expected = sgd_pair()
    backward(actual, 0)
    backward(expected, 0)
    actual.clip_grad_norm_(1.0)
    nn.utils.clip_grad_norm_(params_of(expected), 1.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for optimizer in (actual, expected):
            then(optimizer)
            optimizer.step()
    # A new gradient may have been computed from one that was meant to be clipped.
    assert len(caught) == (then in (replace_one, module_zero_grad))
    assert_close_weights(actual, expected)


def test_gradients_changed_in_place_lose_the_factor_with_a_warning():
    actual, expected = sgd_pair()
    backward(actual, 0)
    actual.clip_grad_norm_(1.0)
    nn.ParameterList(params_of(actual)).zero_grad(set_to_none=False)
    backward(actual, 1)
    with pytest.warns(RuntimeWarning, match="were not clipped"):
        actual.step()
    backward(expected, 1)
    expected.step()
    assert_close_weights(actual, expected)


@pytest.mark.filterwarnings("error")
def test_a_loop_that_edits_clipped_gradients_gets_torchs_steps_after_its_first():
    actual, expected = sgd_pair()
    for step in range(4):
        backward(actual, step)
        backward(expected, step)
        actual.clip_grad_norm_(1.0 if step else 1e9)
        nn.utils.clip_grad_norm_(params_of(expected), 1.0 if step else 1e9)
        for optimizer in (actual, expected):
            params_of(optimizer)[0].grad.add_(0.5)
            optimizer.step()
            optimizer.zero_grad()
    assert_close_weights(actual, expected)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
@pytest.mark.parametrize("clip_until", [0, 2, 4])
@pytest.mark.filterwarnings("error")
def test_grad_scaler_with_an_overflow(options, clip_until):
    """The step after the overflow may be unclipped, and must not get that step's factor."""
    actual, expected = ours("sgd", lr=0.1, codec="fp32", **options), oracle("sgd", lr=0.1)
    clips = (
        actual.clip_grad_norm_,
        lambda limit: nn.utils.clip_grad_norm_(params_of(expected), limit),
    )
    for optimizer, clip in zip((actual, expected), clips, strict=True):
        scaler = torch.amp.GradScaler("cpu", init_scale=1000.0)
        for step in range(4):
            nn.ParameterList(params_of(optimizer)).zero_grad(set_to_none=False)
            backward(optimizer, step, scaler.scale)
            if step == 1:
                params_of(optimizer)[1].grad[3, 3] = torch.inf
            if step < clip_until:
                scaler.unscale_(optimizer)
                clip(5.0)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 500
    assert_close_weights(actual, expected)
    assert [int(state["step"]) for state in actual.state.values()] == [3, 3, 3]


@each_rule
def test_only_on_request_does_the_step_unscale(rule):
    def unscales(optimizer):
        scaler = torch.amp.GradScaler("cpu")
        optimizer.zero_grad()
        backward(optimizer, 0, scaler.scale)
        scaler.step(optimizer)
        return bool(params_of(optimizer)[0].grad.abs().max() > 1000)  # the scaler left it alone

    assert not unscales(ours(rule))
    optimizer = ours(rule, capturable=True)
    assert unscales(optimizer)
    assert unscales(copy.deepcopy(optimizer))
    torch_private.leave_unscaling_to_the_scaler(optimizer)
    assert not unscales(shardq8.convert(optimizer))


@each_rule
@pytest.mark.parametrize("wild", [torch.nan, -torch.inf])
def test_skip_nonfinite_skips_the_whole_step_and_counts_it(rule, wild):
    optimizer = train(ours(rule, skip_nonfinite=True), 2)
    params_of(optimizer)[1].grad[-1, -1] = wild
    optimizer.step()
    actual, expected = snapshot(train(optimizer, 1, first=2)), snapshot(train(ours(rule)))
    for part in ("weights", "state"):
        assert_identical(actual[part], expected[part])
    resumed = ours(rule)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert optimizer.skipped_steps == resumed.skipped_steps == 1


@each_rule
def test_otherwise_a_nan_harms_its_own_weight_alone(rule):
    optimizer = train(ours(rule))
    params_of(optimizer)[0].grad[5, 5] = torch.nan
    optimizer.step()
    weights = params_of(train(optimizer))
    assert [(~weight.isfinite()).nonzero().tolist() for weight in weights] == [[[5, 5]], [], []]
