"""The step's plan lasts while nothing changes, follows what does, and keeps nothing alive."""

import gc
import random
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import shardq8
from shardq8.kernels import cpu
from tests.models import assert_identical
from tests.optim.common import assert_close_weights, parameters, params_of, train
from tests.ranks import assert_same_on_all_ranks, device


def test_a_steady_step_packs_no_table():
    optimizer = train(shardq8.AdamW8bit(parameters()), 1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    with mock.patch.object(cpu, "Table", side_effect=cpu.Table) as packed:
        for step in range(3):
            train(optimizer, 1, first=step)
            optimizer.zero_grad()
            schedule.step()
        assert not packed.called
        params_of(optimizer)[0].data = params_of(optimizer)[0].data.clone()
        train(optimizer, 1)
        assert packed.called


def _move_weights(optimizer, param):
    param.data = param.data.clone()


def _transpose_memory(optimizer, param):
    param.data = param.data.t().clone().t() if param.is_contiguous() else param.data.contiguous()


def _move_moments(optimizer, param):
    state = optimizer.state[param]
    state.update({name: values.clone() for name, values in state.items()})


def _replace_state(optimizer, param):
    optimizer.state[param] = {name: each.clone() for name, each in optimizer.state[param].items()}


def _forget_state(optimizer, param):
    optimizer.state.pop(param, None)


def _reorder(optimizer, param):
    optimizer.param_groups[0]["params"].reverse()


def _regroup(optimizer, param):
    first, second = (group["params"] for group in optimizer.param_groups)
    source, target = (first, second) if len(first) > len(second) else (second, first)
    target.append(source.pop())


def _replace_parameter(optimizer, param):
    optimizer.state[new := nn.Parameter(param.detach().clone())] = optimizer.state.pop(param, {})
    for group in optimizer.param_groups:
        group["params"] = [new if each is param else each for each in group["params"]]


CHANGES = [
    _move_weights,
    _transpose_memory,
    _move_moments,
    _replace_state,
    _forget_state,
    _reorder,
    _regroup,
    _replace_parameter,
]


@pytest.mark.parametrize("seed", range(4))
def test_any_run_of_changes_steps_as_torch_does_and_writes_to_nothing_old(seed):
    def build(cls, **options):
        params = parameters([(64, 128), (67, 71), (64, 128), (30,), (30,)])
        return cls([{"params": params[:3]}, {"params": params[3:], "lr": 0.1}], **options)

    both = build(shardq8.AdamW8bit, codec="fp32"), build(torch.optim.AdamW)
    ours, chance = both[0], random.Random(seed)

    def memory():
        states = [values for state in ours.state.values() for values in state.values()]
        return {each.data_ptr(): each.data for each in (*params_of(ours), *states)}

    for step in range(40):
        change, place, before = chance.choice(CHANGES), chance.randrange(5), memory()
        for optimizer in both:
            change(optimizer, params_of(optimizer)[place])
        left_behind = [before[address] for address in before.keys() - memory().keys()]
        copies = [each.clone() for each in left_behind]
        for optimizer in both:
            train(optimizer, 1, first=step)
        assert_close_weights(*both, atol=1e-5)
        assert_identical(left_behind, copies)


class Points(nn.Module):
    def __init__(self):
        super().__init__()
        self.points = nn.Parameter(torch.randn(3000, 3, device=device()))
        self.staying = nn.Parameter(torch.randn(5000, device=device()))

    def forward(self):
        return self.points.square().sum() + self.staying.square().sum()


def _densify(stage):
    """Gaussian splatting replaces a parameter by a longer one every few steps."""
    weights, alive = [], []
    for cls, options in ((shardq8.AdamW8bit, {"codec": "fp32"}), (torch.optim.AdamW, {})):
        torch.manual_seed(0)
        model = module = Points()
        optimizer, gone = cls(module.parameters(), **options), []
        if stage and options:
            model, _ = shardq8.shard(module, optimizer, stage)
        for step in range(5):
            if step:
                gone += map(
                    weakref.ref, (module.points, *optimizer.state.pop(module.points).values())
                )
                module.points = nn.Parameter(
                    torch.cat([module.points, module.points[:99]]).detach()
                )
                optimizer.param_groups[0]["params"][0] = module.points
            model().backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        alive.append(sum(ref() is not None for ref in gone))
        weights.append(module.state_dict())
    assert alive == [0, 0]
    torch.testing.assert_close(*weights)
    assert_same_on_all_ranks(weights[0].values())


@pytest.mark.parametrize("stage", [None, 2])  # DDP, and so stage 1, cannot follow
def test_a_replaced_parameter_is_followed_and_the_old_one_freed(on_devices, stage):
    on_devices(_densify, 2, stage)
