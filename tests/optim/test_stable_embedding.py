import copy
import pickle

import pytest
import torch
from torch import nn

import shardq8
from shardq8 import AdamW8bit, StableEmbedding
from tests.optim.common import train


def test_it_is_xavier_uniform_and_then_a_layer_norm():
    layer = StableEmbedding(500, 100, padding_idx=3)
    assert 0.099 < layer.weight.abs().max() <= (6 / 600) ** 0.5
    assert not layer.weight[3].any()
    tokens = torch.tensor([[1, 3], [499, 1]])
    assert torch.equal(layer(tokens), nn.functional.layer_norm(layer.weight[tokens], (100,)))


def test_it_matches_the_layer_in_bitsandbytes():
    bnb = pytest.importorskip("bitsandbytes")
    theirs, layer = (
        bnb.nn.StableEmbedding(50, 16, max_norm=0.5),
        StableEmbedding(50, 16, max_norm=0.5),
    )
    layer.load_state_dict(theirs.state_dict())
    assert torch.equal(layer(torch.arange(50)), theirs(torch.arange(50)))


def test_from_pretrained_keeps_the_table():
    table = torch.randn(10, 4).bfloat16()
    layer = StableEmbedding.from_pretrained(table.clone())
    assert torch.equal(layer.weight, table)
    assert not layer.weight.requires_grad
    assert layer(torch.tensor([2])).dtype == torch.bfloat16
    assert StableEmbedding.from_pretrained(table, freeze=False).weight.requires_grad


def assigned(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return model


@pytest.mark.parametrize(
    "remake",
    [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), assigned],
    ids=["plain", "deepcopy", "pickle", "assigned"],
)
@pytest.mark.parametrize(
    "make", [AdamW8bit, lambda params: shardq8.convert(torch.optim.AdamW(params))]
)
def test_its_state_is_fp32(remake, make):
    model = remake(nn.Sequential(StableEmbedding(100, 64), nn.Embedding(100, 64)))
    optimizer = make(model.parameters())
    for each in (optimizer, copy.deepcopy(optimizer)):
        codecs = [entry["codec"] for entry in train(each, 1).state_dict()["state"].values()]
        assert codecs == ["fp32", "fp32", "fp32", "lattice"]
