"""Unusual models, devices and parameters at stage 3."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import shardq8
from tests import ranks
from tests.models import assert_identical, mlp
from tests.parallel.fsdp import harness

pytestmark = pytest.mark.keeps_ranks


def _compiled_wrapper():
    results, first = [], mlp(64, 64, 64)
    for compiles in (False, True):
        module = copy.deepcopy(first)
        earlier = module[0].weight
        model, optimizer = shardq8.shard(module, torch.optim.AdamW(module.parameters()), stage=3)
        model = torch.compile(model, backend="eager") if compiles else model
        for _ in range(2):
            model(torch.ones(2, 64, device=ranks.device())).sum().backward()
            optimizer.step()
        with shardq8.moments(optimizer, earlier if compiles else module[0].weight) as state:
            results.append(dict(state))
    assert_identical(*results)


def test_the_wrapper_compiles_and_moments_takes_an_earlier_parameter(on_devices):
    on_devices(_compiled_wrapper, 2)


def _scripted():
    module = nn.Sequential(nn.Linear(64, 64), torch.jit.script(nn.Linear(64, 64)))
    optimizer = torch.optim.AdamW(module.parameters())
    with pytest.raises(TypeError, match=r"'1', which TorchScript holds.*stage=2"):
        shardq8.shard(module, optimizer, stage=3)
    model, _ = shardq8.shard(module, optimizer, stage=2, overlap_step=True)
    for _ in range(2):
        model(torch.ones(64)).sum().backward()
        optimizer.step()
        ranks.assert_same_on_all_ranks([module[1](torch.ones(64))])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_module_is_refused_and_can_train_at_stage_2(run_ranks):
    run_ranks(_scripted, 2)


def _on_a_numbered_cpu():
    results = []
    for device in ("cpu", "cpu:0", torch.device("cpu", 0)):
        harness.train(*harness.Job(3).wrap(net := harness.Net(), device_ids=[device]))
        results.append(harness.snapshot(net))
    assert_identical(results[1:], results[:-1])


def test_the_cpu_may_have_a_number_as_under_accelerate(run_ranks):
    run_ranks(_on_a_numbered_cpu, 2)


def _flattened():
    torch.manual_seed(0)
    rnn = nn.GRU(8, 8, device=ranks.device())
    expected = harness.snapshot(rnn)
    shardq8.shard(rnn, torch.optim.AdamW(rnn.parameters()), stage=3)
    with (
        mock.patch("torch.backends.cudnn.is_acceptable", return_value=True) as asked,
        mock.patch("torch.backends.cudnn.rnn.get_cudnn_mode", return_value=3),
        mock.patch("torch._use_cudnn_rnn_flatten_weight", return_value=True),
    ):
        rnn.flatten_parameters()
    assert asked.call_count == 4
    assert_identical(harness.snapshot(rnn), expected)


@pytest.mark.nccl
def test_flattening_a_sharded_rnn_for_cudnn_changes_nothing(run_ranks):
    run_ranks(_flattened, 2, transport="nccl")
