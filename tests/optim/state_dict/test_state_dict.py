"""Our own state dict, and the size of the state."""

import logging

import pytest
import torch

import shardq8
from shardq8 import AdamW8bit, CheckpointError
from tests.models import assert_identical
from tests.optim.common import (
    clones,
    next_update_error,
    parameters,
    params_of,
    snapshot,
    through_a_file,
    train,
)

CODECS = ["lattice", "dynamic", "fp32", "lattice4"]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_ends_on_the_bits_of_an_unbroken_one(codec, dtype):
    """torch's loader would cast codes and scales to the weights' type, and garble strings."""
    unbroken = train(AdamW8bit(parameters(dtype=dtype), lr=0.03, betas=(0.8, 0.9), codec=codec))
    resumed = AdamW8bit(clones(unbroken), codec=codec)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    assert_identical(snapshot(resumed), snapshot(unbroken))
    assert_identical(snapshot(train(resumed, first=3)), snapshot(train(unbroken, first=3)))


def test_loaded_state_shares_no_memory_with_its_source():
    source = train(AdamW8bit(parameters()))
    before, target = snapshot(source), AdamW8bit(clones(source))
    target.load_state_dict(source.state_dict())
    train(target)
    assert_identical(snapshot(source), before)


def test_loading_an_empty_state_clears_the_present_one():
    optimizer = AdamW8bit(parameters())
    empty = through_a_file(optimizer.state_dict())
    train(optimizer).load_state_dict(empty)
    assert not optimizer.state
    fresh = AdamW8bit(clones(optimizer))
    assert_identical(snapshot(train(optimizer)), snapshot(train(fresh)))


def test_views_of_a_flat_buffer_do_not_drag_it_into_the_state():
    flat = torch.randn(100_000)
    optimizer = train(AdamW8bit([flat[:5000], flat[5000:5100]]))
    for entry in optimizer.state_dict()["state"].values():
        for values in filter(torch.is_tensor, entry.values()):
            assert values.untyped_storage().nbytes() == values.nbytes


def test_state_follows_names_when_the_order_changes():
    named = list(zip("ab", parameters([(64, 64), (64, 64)]), strict=True))
    source = train(AdamW8bit(named))
    target = AdamW8bit(named[::-1])
    target.load_state_dict(source.state_dict())
    for _, param in named:
        assert_identical(target.state[param], source.state[param])


@pytest.mark.parametrize(("old", "new"), [("dynamic", "lattice"), ("lattice", "fp32")])
def test_another_codec_is_re_encoded_with_one_log_line(old, new, caplog):
    source = train(AdamW8bit(parameters(), codec=old))
    target = AdamW8bit(clones(source), codec=new)
    with caplog.at_level(logging.INFO, "shardq8"):
        target.load_state_dict(source.state_dict())
        assert next_update_error(target, source) < 0.03
    (record,) = caplog.records
    assert f"from {old} to {new} for 2 parameters" in record.getMessage()


DAMAGE = {
    "another rule": (lambda saved: saved["shardq8"].update(rule="lion"), "rule 'lion'"),
    "a newer format": (lambda saved: saved["shardq8"].update(format=99), "upgrade shardq8"),
    "another shape": (lambda saved: saved["state"][1].update(shape=[71, 67]), r"\[71, 67\]"),
    "a lost field": (lambda saved: saved["state"][2].pop("exp_avg"), "exp_avg is missing"),
    "an unknown codec": (lambda saved: saved["state"][1].update(codec="x"), "'x' is unknown"),
    "a bad step": (lambda saved: saved["state"][2].update(step=-1), "step count -1"),
    "fewer parameters": (lambda saved: saved["param_groups"][0]["params"].pop(), "size"),
    "bad betas": (lambda saved: saved["param_groups"][0].update(betas=None), "hyperparameters"),
    "no state": (lambda saved: saved.pop("state"), "needs 'state'"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_refused_state_dict_changes_nothing(damage, message):
    saved = through_a_file(train(AdamW8bit(parameters(), lr=0.5), steps=5).state_dict())
    damage(saved)
    optimizer = train(AdamW8bit(parameters()))
    before = snapshot(optimizer)
    with pytest.raises(CheckpointError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("codec", CODECS)
def test_torch_continues_from_exported_state(codec):
    ours = train(AdamW8bit(parameters(), lr=0.03, betas=(0.8, 0.9), codec=codec))
    theirs = torch.optim.AdamW(clones(ours))
    theirs.load_state_dict(through_a_file(shardq8.export_state_dict(ours.state_dict())))
    assert "codec" not in theirs.param_groups[0]
    assert next_update_error(ours, theirs) < 1e-4


def test_export_refuses_another_librarys_state():
    with pytest.raises(CheckpointError, match="not the state dict of a shardq8"):
        shardq8.export_state_dict(train(torch.optim.AdamW(parameters())).state_dict())


@pytest.mark.parametrize("codec", ["lattice", "dynamic"])
def test_state_takes_at_most_2_05_bytes_per_parameter(codec):
    optimizer = train(AdamW8bit(parameters([(4096,), (67, 71), (300, 301)]), codec=codec), 1)
    count = sum(param.numel() for param in params_of(optimizer))
    tensors = [values for state in optimizer.state.values() for values in state.values()]
    size = shardq8.state_size(optimizer)
    assert size.bytes == sum(values.untyped_storage().nbytes() for values in tensors)
    assert size.bytes <= 2.05 * count
    assert (size.codes, size.fp32, size.fp32_bytes) == (2 * count, 0, 8 * count)


def test_state_size_of_small_tensors_and_of_torch():
    ours, theirs = (train(cls(parameters()), 1) for cls in (AdamW8bit, torch.optim.AdamW))
    assert shardq8.state_size(ours).fp32 == 8 * 30
    assert shardq8.state_size(ours).fp32_bytes == shardq8.state_size(theirs).fp32
    assert shardq8.state_size(AdamW8bit(parameters())).bytes == 0
    with pytest.raises(TypeError, match="takes an optimizer"):
        shardq8.state_size(torch.nn.Linear(1, 1))
