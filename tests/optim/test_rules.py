"""What holds for every optimizer class."""

import copy
import pickle

import pytest
import torch

import shardq8
from shardq8 import CheckpointError
from tests.kernels.cases import ELEMENTWISE
from tests.models import assert_identical
from tests.optim.common import (
    FAMILIES,
    assert_close_weights,
    clones,
    each_rule,
    next_update_error,
    oracle,
    ours,
    parameters,
    params_of,
    snapshot,
    through_a_file,
    train,
)

IN_TORCH = [name for name in FAMILIES if FAMILIES[name].oracle.__module__.startswith("torch.")]


@each_rule
def test_fp32_state_follows_the_oracle_in_float64(rule):
    exact = train(oracle(rule, parameters(dtype=torch.float64)), 10)
    assert_close_weights(train(ours(rule, codec="fp32"), 10), exact)


@each_rule
def test_maximize_is_a_step_on_the_negated_gradient(rule):
    ascent, descent = train(ours(rule, maximize=True), 1), ours(rule)
    for param, other in zip(params_of(descent), params_of(ascent), strict=True):
        param.grad = -other.grad
    descent.step()
    assert_identical(snapshot(ascent)["weights"], snapshot(descent)["weights"])


@each_rule
def test_a_file_a_copy_and_a_pickle_all_continue_on_the_same_bits(rule):
    unbroken = train(ours(rule, lr=0.03))
    resumed = ELEMENTWISE[rule](clones(unbroken))
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    others = resumed, copy.deepcopy(unbroken), pickle.loads(pickle.dumps(unbroken))
    expected = snapshot(train(unbroken, first=3))
    for other in others:
        assert_identical(snapshot(train(other, first=3)), expected)


@each_rule
def test_state_takes_a_quarter_of_the_oracles_bytes(rule):
    size, exact = (
        shardq8.state_size(train(make(rule, parameters([(64, 128)])), 1)) for make in (ours, oracle)
    )
    assert size.fp32_bytes == exact.fp32_bytes
    assert size.bytes <= 2.05 / 8 * exact.fp32_bytes


@each_rule
def test_state_moves_in_from_the_oracle_and_back(rule):
    source = train(oracle(rule, lr=0.25), 5)
    imported = ELEMENTWISE[rule](clones(source), codec="fp32")
    imported.load_state_dict(through_a_file(source.state_dict()))
    assert next_update_error(imported, source) < 1e-4

    exported = FAMILIES[rule].oracle(clones(imported))
    exported.load_state_dict(through_a_file(shardq8.export_state_dict(imported.state_dict())))
    assert next_update_error(imported, exported, step=101) < 1e-4


@each_rule
def test_the_state_of_every_other_rule_is_refused(rule):
    for other in ELEMENTWISE.keys() - {rule}:
        saved = [train(ours(other), 1).state_dict()]
        if {rule, other} != {"adam", "adamw"}:  # in torch's form they differ by a hyperparameter
            saved.append(train(oracle(other), 1).state_dict())
        for state_dict in saved:
            with pytest.raises(CheckpointError, match="rule"):
                ours(rule).load_state_dict(state_dict)


@pytest.mark.parametrize("rule", IN_TORCH)
@pytest.mark.parametrize("steps", [0, 5])
def test_torchs_class_converts_with_its_state(rule, steps):
    converted, plain = (train(oracle(rule), steps) for _ in range(2))
    assert type(shardq8.convert(converted)) is ELEMENTWISE[rule]
    assert next_update_error(converted, plain) < 0.02


def test_adagrad_makes_no_state_before_its_first_step():
    assert not shardq8.Adagrad8bit(parameters()).state


def test_sgds_momentum_may_rise_from_zero_and_fall_back():
    pair = (
        shardq8.SGD8bit(parameters(), lr=0.1, codec="fp32"),
        torch.optim.SGD(parameters(), lr=0.1),
    )
    for step, momentum in enumerate([0, 0, 0.5, 0.9, 0]):
        for optimizer in pair:
            optimizer.param_groups[0].update(momentum=momentum, dampening=0.3)
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
            train(optimizer, 1, first=step)
    assert_close_weights(*pair)


def test_centered_rmsprop_survives_a_nearly_constant_gradient():
    """The variance is then far below the rounding error of the mean square."""
    weights = torch.zeros(4096), torch.zeros(4096, dtype=torch.float64)
    classes = shardq8.RMSprop8bit, torch.optim.RMSprop
    for cls, weight in zip(classes, weights, strict=True):
        optimizer, generator = cls([weight], centered=True), torch.Generator().manual_seed(0)
        for _ in range(800):
            weight.grad = (1 + 0.03 * torch.randn(4096, generator=generator)).to(weight)
            optimizer.step()
    # Rounding the mean adds to the variance, which errs on the side of smaller steps.
    ratios = weights[0] / weights[1]
    assert 0.6 < ratios.min() <= ratios.max() < 1.1


@pytest.mark.parametrize("rule", ["lamb", "lars"])
@pytest.mark.parametrize("options", [{"trust_clip": True}, {"trust_coefficient": 0.3}])
def test_the_trust_ratio_of_small_large_and_zero_weights(rule, options):
    def weights(dtype):
        scales = (1e-3, 1e3, 0)
        return [p.detach() * x for p, x in zip(parameters(dtype=dtype), scales, strict=True)]

    actual = train(ours(rule, weights(torch.float32), codec="fp32", **options))
    exact = train(oracle(rule, weights(torch.float64), **options))
    for weight, expected in zip(params_of(actual), params_of(exact), strict=True):
        assert (weight - expected).norm() <= 1e-6 * expected.norm()


@pytest.mark.parametrize(
    ("rule", "options", "error", "message"),
    [
        ("lion", {"lr": -1}, ValueError, "Invalid lr"),
        ("lion", {"lr": torch.ones(2)}, ValueError, "1-element"),
        ("lion", {"betas": (0.9, 1)}, ValueError, "index 1"),
        ("lion", {"optim_bits": 8}, TypeError, "optim_bits"),
        ("ademamix", {"betas": (0.9, 0.99)}, ValueError, "3 numbers"),
        ("ademamix", {"betas": (0, 0.9, 0.99)}, ValueError, "t_beta3"),
        ("lamb", {"eps": float("nan")}, ValueError, "Invalid eps"),
        ("lars", {"nesterov": True, "momentum": 0}, ValueError, "Nesterov"),
        ("sgd", {"differentiable": True}, ValueError, "differentiable"),
        ("adamw", {"backend": "tpu"}, ValueError, "Unknown backend"),
        ("adamw", {"min_8bit_size": -1}, ValueError, "min_8bit_size"),
        ("adamw", {"master_weights": "yes"}, ValueError, "master_weights"),
    ],
)
def test_bad_arguments_are_named(rule, options, error, message):
    with pytest.raises(error, match=message):
        ours(rule, **options)
