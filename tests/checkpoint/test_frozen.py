"""Checkpoints that a release wrote. They are never rewritten: every later release must open them.

For a new format version, run `python -m tests.checkpoint.test_frozen` and commit what it adds.
"""

import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import shardq8
from shardq8.codecs.base import Codec
from shardq8.codecs.lattice4 import Lattice4
from shardq8.optim.classes import BY_RULE_NAME
from shardq8.optim.state import schema
from tests import ranks
from tests.integrations.lightning.common import Plain, fit
from tests.models import assert_identical, without_names

FROZEN = Path(__file__).parent / "frozen"
VERSIONS = [f"v{version}" for version in range(1, schema.FORMAT_VERSION + 1)]
RULES = {
    "adam": {"amsgrad": True},
    "adamw": {},
    "sgd": {"momentum": 0.9},
    "rmsprop": {"momentum": 0.9, "centered": True},
    "adagrad": {},
    "lion": {},
    "ademamix": {},
    "lamb": {},
    "lars": {"momentum": 0.9},
}
MORE_RULES = ("nadam", "radam", "adamax", "muon")
CODECS = ("lattice", "dynamic", "fp32")


def _run():
    """Each rule in each codec, and bf16 weights with their correction bits."""
    module, optimizers = nn.ParameterDict(), []
    for rule, options in RULES.items():
        groups = []
        for codec in CODECS if rule == "adamw" else CODECS[:1]:
            module[f"{rule}_{codec}"] = torch.randn(3, 100)
            groups.append({"params": [module[f"{rule}_{codec}"]], "codec": codec})
        if rule == "adamw":
            module["bf16"] = torch.randn(300).bfloat16()
            groups.append({"params": [module["bf16"]], "master_weights": True})
        options = {"lr": 0.01, "min_8bit_size": 0, "backend": "reference", **options}
        optimizers.append(BY_RULE_NAME[rule](groups, **options))
    return shardq8.shard(module, optimizers)


def _step(model, optimizers, step):
    for param in model.parameters():
        param.grad = (torch.arange(300.0) * step).sin().view(param.shape).to(param.dtype)
    for optimizer in optimizers:
        optimizer.step()


def _more_rules():
    """Those that the first checkpoint of version 1 lacks, and another's key in the state."""
    module = nn.ParameterDict({rule: torch.randn(3, 100) for rule in MORE_RULES})
    options = {"lr": 0.01, "min_8bit_size": 0, "backend": "reference"}
    optimizers = [BY_RULE_NAME[rule]([module[rule]], **options) for rule in MORE_RULES]
    return shardq8.shard(module, optimizers)


def _as_then(optimizer):
    """Without the dict that keeps torch's SGD and Muon from restarting, which holds no state."""
    state_dict = optimizer.state_dict()
    for entry in state_dict["state"].values():
        if isinstance(entry.get("momentum_buffer"), dict):
            del entry["momentum_buffer"]
    return state_dict


def _freeze_more_rules(folder):
    model, optimizers = _more_rules()
    optimizers[0].state[model.module["nadam"]]["slow"] = torch.arange(3.0)
    for step in (1, 2, 3):
        _step(model, optimizers, step)
    before = copy.deepcopy([model, optimizers])
    _step(model, optimizers, 4)
    shardq8.save(folder / "more-rules", *before, extra=model.module.state_dict())


@pytest.mark.parametrize("version", VERSIONS)
def test_the_frozen_state_of_more_rules_takes_the_step_it_took_then(version):
    model, optimizers = _more_rules()
    expected = shardq8.load(FROZEN / version / "more-rules", model, optimizers)
    saved = torch.load(FROZEN / version / "more-rules")["optimizer_states"]
    for optimizer, state_dict in zip(optimizers, saved, strict=True):
        assert_identical(without_names(_as_then(optimizer)), without_names(state_dict))
    _step(model, optimizers, 4)
    for rule in MORE_RULES:  # processors round bf16 products in different ways
        atol = 1e-4 if rule == "muon" else 1e-6
        torch.testing.assert_close(model.module[rule], expected[rule], rtol=0, atol=atol)


def _lattice4():
    module = nn.ParameterDict({"fp32": torch.randn(3, 100), "bf16": torch.randn(300).bfloat16()})
    options = {"lr": 0.01, "min_8bit_size": 0, "backend": "reference", "master_weights": True}
    optimizer = shardq8.AdamW8bit(module.parameters(), codec="lattice4", **options)
    return shardq8.shard(module, [optimizer])


def _freeze_lattice4(folder):
    model, optimizers = _lattice4()
    for step in (1, 2, 3):
        _step(model, optimizers, step)
    before = copy.deepcopy([model, optimizers])
    with mock.patch.object(Lattice4, "update", Codec.update):
        for step in (4, 5):  # the second shows how the first was encoded
            _step(model, optimizers, step)
    shardq8.save(folder / "lattice4", *before, extra=model.module.state_dict())


@pytest.mark.parametrize("version", VERSIONS)
def test_frozen_lattice4_state_takes_the_steps_it_took_then(version, monkeypatch):
    # The stored steps are plain Adam's. The limit on lattice4's updates is no part of the format.
    monkeypatch.setattr(Lattice4, "update", Codec.update)
    model, optimizers = _lattice4()
    expected = shardq8.load(FROZEN / version / "lattice4", model, optimizers)
    (saved,) = torch.load(FROZEN / version / "lattice4")["optimizer_states"]
    assert_identical(without_names(optimizers[0].state_dict()), without_names(saved))
    for step in (4, 5):
        _step(model, optimizers, step)
    torch.testing.assert_close(model.module.state_dict(), expected)


class Small(Plain):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(64, 64)


def _freeze(folder):
    model, optimizers = _run()
    for step in (1, 2, 3):
        _step(model, optimizers, step)
    for layout in ("single", "sharded"):
        shardq8.save(folder / layout, model, optimizers, layout, {"step": 3})
    _step(model, optimizers, 4)
    fit(Small(), shardq8.ShardQ8Strategy(), max_epochs=1).save_checkpoint(folder / "lightning")
    later = Small()
    fit(later, shardq8.ShardQ8Strategy())
    return {"plain": model.module.state_dict(), "lightning": later.state_dict()}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("layout", ["single", "sharded"])
def test_a_frozen_checkpoint_opens_whole_and_takes_the_step_it_took_then(version, layout):
    model, optimizers = _run()
    assert shardq8.load(FROZEN / version / layout, model, optimizers) == {"step": 3}
    saved = torch.load(FROZEN / version / "single")
    assert_identical(model.module.state_dict(), saved["state_dict"])
    for optimizer, state_dict in zip(optimizers, saved["optimizer_states"], strict=True):
        assert_identical(_as_then(optimizer)["state"], state_dict["state"])
    _step(model, optimizers, 4)
    expected = torch.load(FROZEN / version / "expected.pt")["plain"]
    torch.testing.assert_close(model.module.state_dict(), expected)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_frozen_lightning_checkpoint_resumes(version):
    module = Small()
    fit(module, shardq8.ShardQ8Strategy(), 1, FROZEN / version / "lightning")
    expected = torch.load(FROZEN / version / "expected.pt")["lightning"]
    # Another order of summation can move a code by one.
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=1e-3)


if __name__ == "__main__":
    from tests.checkpoint import test_frozen  # under this name the ranks can import `_freeze`

    (FROZEN / VERSIONS[-1]).mkdir(parents=True)
    results = ranks.run(test_frozen._freeze, 2, FROZEN / VERSIONS[-1])
    torch.save(results[0], FROZEN / VERSIONS[-1] / "expected.pt")
    _freeze_more_rules(FROZEN / VERSIONS[-1])
    _freeze_lattice4(FROZEN / VERSIONS[-1])
