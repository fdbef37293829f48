"""Other libraries take our wrappers off as they take DDP off."""

import torch
from accelerate.utils import extract_model_from_parallel
from torch import nn
from transformers.modeling_utils import unwrap_model

import shardq8
from tests import ranks


def _unwrap_at(*stages):
    for stage in stages:
        net = nn.Linear(8, 8).to(ranks.device())
        model, _ = shardq8.shard(net, torch.optim.AdamW(net.parameters()), stage=stage)
        assert unwrap_model(model) is extract_model_from_parallel(model) is net
        assert list(unwrap_model(model).state_dict()) == ["weight", "bias"]


def test_every_stage_is_unwrapped(on_devices):
    on_devices(_unwrap_at, 2, 1, 2, 3)


def test_so_is_the_model_of_a_single_process():
    _unwrap_at(1)
