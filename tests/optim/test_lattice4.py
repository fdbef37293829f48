"""`codec="lattice4"` as a user meets it, and the import of torchao's 4-bit and FP8 state."""

import functools
import json
import logging

import pytest
import torch
from torch import nn

import shardq8
from benchmarks import fidelity, streams
from shardq8 import AdamW8bit, CheckpointError
from shardq8.cli import main
from shardq8.optim.classes import BY_RULE_NAME
from tests.checkpoint import common as checkpoints
from tests.integrations.lightning.common import Plain, fit
from tests.models import assert_identical, mlp
from tests.optim.common import (
    clones,
    next_update_error,
    parameters,
    snapshot,
    through_a_file,
    train,
)

OTHER_RULES = sorted(BY_RULE_NAME.keys() - {"adam", "adamw"})


@pytest.fixture
def torchao():
    with torch.compiler.set_stance("force_eager"):
        yield pytest.importorskip("torchao.optim")


def exported(optimizer):
    return shardq8.export_state_dict(optimizer.state_dict())["state"]


@pytest.mark.usefixtures("torchao")
def test_updates_on_a_language_model():
    columns = ["lattice4", "torchao-4bit"]
    ours, theirs = fidelity.compare("AdamW", streams.language_model(100), columns).values()
    assert 0 < ours.error <= min(0.19, 0.5 * theirs.error)
    assert ours.peak <= 1.1


@pytest.mark.parametrize(("model", "error"), [("ReLU MLP", 0.32), ("conv net", 0.2)])
def test_updates_on_other_kinds_of_model(model, error):
    (ours,) = fidelity.compare("AdamW", streams.REAL[model](400), ["lattice4"]).values()
    assert 0 < ours.error <= error
    assert ours.peak <= 1.1


@pytest.mark.parametrize("name", streams.HOSTILE)
def test_no_hostile_stream_overshoots(name):
    """A root takes hundreds of steps to drift far from its true value."""
    (ours,) = fidelity.compare("AdamW", streams.HOSTILE[name](600), ["lattice4"]).values()
    assert ours.error <= 0.46
    assert ours.peak <= 1.2


def test_state_takes_nine_eighths_of_a_byte():
    optimizer = train(AdamW8bit(parameters([(64, 128)]), codec="lattice4"), 1)
    (state,) = optimizer.state.values()
    held = sum(values.untyped_storage().nbytes() for values in state.values())
    assert shardq8.state_size(optimizer).bytes == held == 64 * 128 * 9 // 8 + 8  # and the step


@pytest.mark.parametrize("rule", OTHER_RULES)
def test_other_classes_refuse_it(rule):
    with pytest.raises(ValueError, match=f"'lattice4' is only for Adam and AdamW.* is {rule}"):
        BY_RULE_NAME[rule](parameters([(64, 64)]), codec="lattice4")


def test_amsgrad_is_refused_however_it_arrives():
    optimizer = train(AdamW8bit(parameters(), codec="lattice4"))
    before = snapshot(optimizer)
    saved = train(torch.optim.AdamW(parameters(), amsgrad=True)).state_dict()
    refused = functools.partial(pytest.raises, ValueError, match="lattice4.*adamw with amsgrad")
    with refused():
        AdamW8bit(parameters(), amsgrad=True, codec="lattice4")
    with refused():
        optimizer.load_state_dict(saved)
    with refused():
        optimizer.add_param_group({"params": parameters(), "amsgrad": True})
    optimizer.param_groups[0]["amsgrad"] = True
    with refused():
        optimizer.step()
    optimizer.param_groups[0]["amsgrad"] = False
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("stage", [None, 1, 2, 3])
def test_a_conversion_is_refused_before_any_optimizer_changes(stage):
    model = mlp(64, 64, 64)
    adamw, nadam = (
        torch.optim.AdamW(model[0].parameters()),
        torch.optim.NAdam(model[2].parameters()),
    )
    before = [snapshot(train(each)) for each in (adamw, nadam)]
    convert = functools.partial(shardq8.convert, nadam)
    shard = functools.partial(shardq8.shard, model, [adamw, nadam], stage)
    with pytest.raises(ValueError, match="lattice4.* is nadam"):
        (shard if stage else convert)(codec="lattice4")
    assert (type(adamw), type(nadam)) == (torch.optim.AdamW, torch.optim.NAdam)
    assert_identical([snapshot(adamw), snapshot(nadam)], before)


def test_a_group_that_chose_another_codec_keeps_it():
    model = mlp(64, 64, 64)
    groups = [{"params": model[0].parameters(), "amsgrad": True, "codec": "lattice"}]
    optimizer = torch.optim.Adam([*groups, {"params": model[2].parameters()}])
    shardq8.shard(model, optimizer, codec="lattice4", backend="reference")
    codecs = [entry["codec"] for entry in train(optimizer).state_dict()["state"].values()]
    assert codecs == ["lattice", "fp32", "lattice4", "fp32"]


def test_the_strategy_uses_it_for_adamw_and_refuses_it_for_sgd():
    strategy = functools.partial(shardq8.ShardQ8Strategy, codec="lattice4")
    (optimizer,) = fit(Plain(), strategy(), 1, max_epochs=1).optimizers
    assert optimizer.state_dict()["state"][0]["codec"] == "lattice4"
    module = Plain()
    module.adamw = torch.optim.SGD
    with pytest.raises(ValueError, match="lattice4.* is sgd"):
        fit(module, strategy(), 1)
    assert_identical(module.state_dict(), Plain().state_dict())


@pytest.mark.parametrize("other", ["lattice", "dynamic", "fp32"])
def test_loading_converts_from_and_to_every_codec(other, caplog):
    for old, new, limit in ((other, "lattice4", 0.15), ("lattice4", other, 0.03)):
        source = train(AdamW8bit(parameters(), codec=old), 10)
        target = AdamW8bit(clones(source), codec=new)
        with caplog.at_level(logging.INFO, "shardq8"):
            target.load_state_dict(through_a_file(source.state_dict()))
        assert f"from {old} to {new} for 2 parameters" in caplog.records[-1].getMessage()
        assert target.state_dict()["state"][0]["codec"] == new
        assert next_update_error(target, source) < limit


def test_state_that_torch_loaded_before_the_conversion_keeps_its_bits():
    source = train(AdamW8bit(parameters(), codec="lattice4"))
    target = torch.optim.AdamW(clones(source))
    target.load_state_dict(through_a_file(source.state_dict()))
    shardq8.convert(target)
    assert_identical(target.state_dict()["state"], source.state_dict()["state"])


def test_the_command_inspects_and_converts_it(tmp_path, capsys):
    run = checkpoints.sharded_run(2, codec="lattice4")
    shardq8.save(tmp_path / "first", *run)
    for source, to in [("first", "sharded"), ("sharded", "single"), ("sharded", "torch")]:
        assert main(["convert", str(tmp_path / source), str(tmp_path / to), "--to", to]) == 0
    capsys.readouterr()
    assert main(["inspect", str(tmp_path / "sharded"), "--json"]) == 0
    sums = json.loads(capsys.readouterr().out)["optimizers"][0]["codecs"]["lattice4"]
    assert sums["bytes"] / sums["parameters"] == pytest.approx(1.125, abs=0.002)
    loaded = checkpoints.sharded_run(seed=1, codec="lattice4")
    shardq8.load(tmp_path / "single", *loaded)
    assert_identical(checkpoints.snapshot(*loaded), checkpoints.snapshot(*run))
    plain = torch.load(tmp_path / "torch")["optimizer_states"][0]
    assert_identical(plain["state"], exported(run[1]))


@pytest.mark.parametrize("form", ["4bit", "Fp8"])
def test_torchaos_state_becomes_what_torchao_decodes(torchao, form):
    source = train(getattr(torchao, f"AdamW{form}")(parameters(), lr=0.03125), 5)
    quantized = next(iter(source.state.values()))["exp_avg"]
    assert type(quantized).__name__ == f"OptimState{form}"
    saved = through_a_file(source.state_dict())
    target = AdamW8bit(clones(source), codec="fp32")
    target.load_state_dict(saved)
    for ours, theirs in zip(exported(target).values(), source.state.values(), strict=True):
        for name in ("exp_avg", "exp_avg_sq"):
            is_plain = type(theirs[name]) is torch.Tensor
            assert torch.equal(ours[name], theirs[name] if is_plain else theirs[name].dequantize())
    assert next_update_error(target, source) < 1e-4

    target.load_state_dict(through_a_file(source.state_dict()))
    assert next_update_error(shardq8.convert(source, codec="lattice4"), target, 101) < 0.15


@pytest.mark.parametrize(
    ("form", "part", "damage", "message"),
    [
        ("4bit", "codes", lambda codes: codes[1:], "do not fit"),
        ("4bit", "qmap", lambda book: book[1:], "16 values"),
        ("4bit", "scale", lambda _: None, "scales"),
        ("Fp8", "scale", lambda scales: scales[1:], "do not fit"),
        ("Fp8", "codes", torch.Tensor.half, "8-bit floats"),
    ],
)
def test_damaged_state_of_torchaos_is_refused(torchao, form, part, damage, message):
    params = [nn.Parameter(torch.zeros(64, 128))]
    saved = train(getattr(torchao, f"AdamW{form}")(params), 1).state_dict()
    parts = vars(saved["state"][0]["exp_avg"])
    parts[part] = damage(parts[part])
    with pytest.raises(CheckpointError, match=message):
        AdamW8bit(params).load_state_dict(saved)
