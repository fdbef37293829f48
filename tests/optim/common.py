"""Parameters, gradients and comparisons that the optimizer tests share."""

import copy
import io
from typing import NamedTuple

import pytest
import torch
from torch import nn

from tests.kernels.cases import ELEMENTWISE, RULES

# 8-bit in whole blocks, 8-bit with a short last block, and too small to quantize.
SHAPES = [(64, 128), (67, 71), (30,)]


def parameters(shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def clones(optimizer):
    return [nn.Parameter(param.detach().clone()) for param in params_of(optimizer)]


def set_grads(optimizer, step):
    """They depend on the shapes and the step alone."""
    generator = torch.Generator().manual_seed(1 + step)
    for param in params_of(optimizer):
        param.grad = torch.randn(param.shape, generator=generator).to(param)


def train(optimizer, steps=3, first=0):
    for step in range(first, first + steps):
        set_grads(optimizer, step)
        optimizer.step()
    return optimizer


def through_a_file(state_dict, weights_only=True):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def snapshot(optimizer):
    weights = [param.detach() for param in params_of(optimizer)]
    return copy.deepcopy({"weights": weights, **optimizer.state_dict()})


def _flat_weights(optimizer):
    return torch.cat([param.detach().flatten() for param in params_of(optimizer)]).double()


def next_update_error(ours, theirs, step=100):
    """The relative L2 gap between the updates of two optimizers on the same gradients."""
    updates = []
    for optimizer in (ours, theirs):
        before = _flat_weights(optimizer)
        updates.append(_flat_weights(train(optimizer, 1, first=step)) - before)
    return float((updates[0] - updates[1]).norm() / updates[1].norm())


class Family(NamedTuple):
    oracle: type[torch.optim.Optimizer]
    options: dict


# Where the kernels' own options would leave out something that a class does.
_OPTIONS = {
    "adam": {"weight_decay": 0.1},
    "adamw": {},
    "sgd": {"momentum": 0.9, "weight_decay": 0.1},
    "rmsprop": {"momentum": 0.5, "centered": True},
    "adagrad": {"initial_accumulator_value": 0.5},
    "ademamix": {"t_alpha": 4, "t_beta3": 7},
    "lars": {"weight_decay": 0.1, "lr": 1.0},
}
FAMILIES = {
    name: Family(RULES[name].oracle, _OPTIONS.get(name, RULES[name].options))
    for name in ELEMENTWISE
}
each_rule = pytest.mark.parametrize("rule", ELEMENTWISE)


def ours(rule, params=None, **options):
    return ELEMENTWISE[rule](params or parameters(), **FAMILIES[rule].options | options)


def oracle(rule, params=None, **options):
    return FAMILIES[rule].oracle(params or parameters(), **FAMILIES[rule].options | options)


def assert_close_weights(actual, expected, atol=1e-6):
    doubles = ([p.detach().double() for p in params_of(each)] for each in (actual, expected))
    torch.testing.assert_close(*doubles, rtol=2e-6, atol=atol)
