"""A model from the meta device starts as it would have on the CPU, or is refused."""

import copy
import random
import warnings

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn

import shardq8
import shardq8.fabric
from tests import ranks
from tests.models import assert_identical

pytestmark = pytest.mark.keeps_ranks


def _sharded(module):
    trained = [param for param in module.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    return shardq8.shard(module, optimizer, 3, device_ids=[ranks.device()])


def _weights(module):
    with shardq8.gathered(module):
        return {name: each.to("cpu", copy=True) for name, each in module.state_dict().items()}


def _net():
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(2))
    return nn.Sequential(nn.Embedding(11, 8), *blocks, nn.Linear(8, 3))


def _encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)


class Gained(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.gain = nn.Parameter(torch.empty(8))

    def reset_parameters(self):
        super().reset_parameters()
        self.bias.data.fill_(7.0)
        if hasattr(self, "gain"):
            nn.init.ones_(self.gain)


def _keeps_what_was_assigned():
    chance = random.Random(0)
    for _ in range(4):
        with torch.device("meta"):
            module = nn.Sequential(Gained(), Gained(), Gained())
        # It runs after the blocks have been sharded.
        module.reset_parameters = lambda module=module: nn.init.zeros_(module[0].weight)
        shapes = {name: param.shape for name, param in module.named_parameters()}
        given = {name: torch.full(shapes[name], 3.0) for name in chance.sample(list(shapes), 4)}
        module.load_state_dict(copy.deepcopy(given), strict=False, assign=True)
        _sharded(module)
        found = _weights(module)
        constants = {"gain": 1.0, "bias": 7.0, "0.weight": 0.0}
        for name, values in found.items():
            if name in given:
                assert_identical(values, given[name])
            elif (constant := constants.get(name, constants.get(name[2:]))) is not None:
                assert (values == constant).all(), name
            else:
                assert 0 < values.abs().max() < 8**-0.5


def _copies_start_equal():
    for make in (_net, _encoder, lambda: nn.Sequential(_encoder(), nn.Linear(8, 8))):
        with torch.device("meta"):
            module = nn.ModuleDict({"other": nn.Linear(8, 8), "policy": make()}).bfloat16()
        module["reference"] = copy.deepcopy(module["policy"]).requires_grad_(False)
        _sharded(module)
        found = _weights(module)
        for name in module["policy"].state_dict():
            assert_identical(found[f"reference.{name}"], found[f"policy.{name}"])
    assert_identical(*(found[f"policy.0.layers.{n}.linear1.weight"] for n in (0, 1)))  # as in torch
    assert not found["other.weight"].equal(found["policy.1.weight"])
    with torch.device("meta"):
        module = nn.ModuleList([_net(), _net(), nn.Transformer(8, 2, 2, 2, 16, batch_first=True)])
    _sharded(module)
    found = _weights(module)
    assert not found["0.0.weight"].equal(found["1.0.weight"])
    assert not found["2.encoder.layers.0.linear1.weight"].equal(
        found["2.encoder.layers.1.linear1.weight"]
    )


def _recurrent_layers_follow_one_process():
    for cls in (nn.LSTM, nn.GRU):
        with torch.device("meta"):
            module = cls(8, 8, num_layers=2, bidirectional=True)
        model, optimizer = _sharded(module)
        alone, inputs = cls(8, 8, num_layers=2, bidirectional=True), torch.ones(4, 8)
        for _ in range(2):
            alone.load_state_dict(_weights(module))
            torch.testing.assert_close(output := model(inputs)[0], alone(inputs)[0])
            output.sum().backward()
            optimizer.step()
        assert not alone.weight_hh_l1.equal(_weights(module)["weight_hh_l1"])


def test_assigned_weights_and_copies_keep_their_meaning(on_devices):
    on_devices(_keeps_what_was_assigned, 2)
    on_devices(_copies_start_equal, 2)


def test_recurrent_layers(run_ranks):
    run_ranks(_recurrent_layers_follow_one_process, 2)


def _load_in_vain(module):
    with warnings.catch_warnings(action="ignore"):
        module.load_state_dict(_net().state_dict())
    return module


def _zeroed(module):
    nn.init.zeros_(module[-1].weight)
    return module


def _with_a_bare_parameter(module):
    module[-1].scale = nn.Parameter(torch.ones(3, device="meta"))
    return module


def _one_of_two_copied(module):
    with torch.device("meta"):
        return nn.ModuleDict({"a": module, "b": _net(), "target": copy.deepcopy(module)})


def _refuses():
    for change, message in [
        (_load_in_vain, "'weight' of Embedding at '0' was given values on the meta.*shardq8.load"),
        (_zeroed, "'weight' of Linear at '3' was given values.*reset_parameters"),
        (_with_a_bare_parameter, "Nothing fills the weight 'scale' of Linear"),
        (copy.deepcopy, "copied on the meta device.*after sharding"),
        (_one_of_two_copied, "Sequential at 'target' was copied"),
    ]:
        with torch.device("meta"):
            module = _net()
        with pytest.raises(ValueError, match=message):
            _sharded(change(module))
    with torch.device("meta"):
        module = _net()
    _sharded(module)
    assert_identical(_weights(module), _weights(_sharded(copy.deepcopy(module))[0].module))


def test_values_that_cannot_be_known_are_refused(run_ranks):
    run_ranks(_refuses, 2)


def test_under_init_module_a_write_through_data_is_seen():
    fabric = Fabric(accelerator="cpu", devices=1, strategy=shardq8.fabric.ShardQ8Strategy(stage=3))
    fabric.launch()
    with fabric.init_module(empty_init=True):
        cast, zeroed = _net().double(), _net()
        zeroed[-1].weight.data.zero_()
    assert fabric.setup_module(cast)(torch.arange(4)).isfinite().all()
    with pytest.raises(ValueError, match="was given values on the meta device"):
        fabric.setup_module(zeroed)
