"""State that the installed torch.optim, bitsandbytes and torchao write."""

import logging

import pytest
import torch

from shardq8 import Adam8bit, AdamW8bit, CheckpointError
from tests.models import assert_identical
from tests.optim.common import (
    clones,
    next_update_error,
    parameters,
    snapshot,
    through_a_file,
    train,
)

bnb = pytest.importorskip("bitsandbytes")
torchao_optim = pytest.importorskip("torchao.optim")

OPTIONS = {"lr": 0.03125, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.2}
NESTED = "__bnb_optimizer_quant_state__"
WRITERS = {
    "torch": torch.optim.AdamW,
    "bitsandbytes": bnb.optim.AdamW8bit,
    "bitsandbytes, 32-bit": bnb.optim.AdamW32bit,
    "torchao": torchao_optim.AdamW8bit,
}


@pytest.fixture(autouse=True)
def _eager_torchao():
    with torch.compiler.set_stance("force_eager"):
        yield


def resumed(source, cls=AdamW8bit, saved=None, **options):
    target = cls(clones(source), **options)
    target.load_state_dict(saved or through_a_file(source.state_dict()))
    return target


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(("codec", "limit"), [("fp32", 1e-4), ("lattice", 0.02)])
def test_steps_hyperparameters_and_moments_carry_over(writer, codec, limit):
    source = train(WRITERS[writer](parameters(), **OPTIONS), steps=5)
    target = resumed(source, codec=codec)
    assert [int(state["step"]) for state in target.state.values()] == [5, 5, 5]
    assert {name: target.param_groups[0][name] for name in OPTIONS} == OPTIONS
    assert type(target.param_groups[0]["lr"]) is float
    assert next_update_error(target, source) < limit


def test_bitsandbytes_state_is_copied_exactly_and_silently(caplog):
    source = train(bnb.optim.AdamW8bit(parameters()))
    with caplog.at_level(logging.INFO, "shardq8"):
        target = resumed(source, codec="dynamic")
    assert not caplog.records
    for ours, theirs in list(zip(target.state.values(), source.state.values(), strict=True))[:2]:
        for number, name in [(1, "exp_avg"), (2, "exp_avg_sq")]:
            assert torch.equal(ours[f"{name}_codes"], theirs[f"state{number}"].view(-1))
            assert torch.equal(ours[f"{name}_scales"], theirs[f"absmax{number}"])


def test_torchao_state_is_copied_exactly():
    source = train(torchao_optim.AdamW8bit(parameters([(64, 128)])))
    (ours,), (theirs,) = resumed(source, codec="dynamic").state.values(), source.state.values()
    for name in ("exp_avg", "exp_avg_sq"):
        assert torch.equal(ours[f"{name}_codes"], theirs[name].codes.view(-1))
        assert torch.equal(ours[f"{name}_scales"], theirs[name].scale)


@pytest.mark.parametrize("writer", ["torch", "bitsandbytes", "torchao"])
def test_re_encoding_logs_one_line(writer, caplog):
    source = train(WRITERS[writer](parameters()))
    with caplog.at_level(logging.INFO, "shardq8"):
        train(resumed(source))
    (record,) = [record for record in caplog.records if record.name == "shardq8"]
    assert "re-encoded" in record.getMessage()


@pytest.mark.parametrize("block", [256, 2048])
@pytest.mark.parametrize("linear_book", [False, True])
def test_older_bitsandbytes_layouts(block, linear_book):
    """They are not nested, and their block size and code book are read from the file."""
    source = train(bnb.optim.AdamW32bit(parameters([(67, 71)])))
    saved, expected = through_a_file(source.state_dict()), []
    entry = saved["state"][0]
    entry.update(entry.pop(NESTED))
    for number, signed in [(1, True), (2, False)]:
        make = (
            bnb.functional.create_linear_map if linear_book else bnb.functional.create_dynamic_map
        )
        book = make(signed=signed)
        codes, rest = bnb.functional.quantize_blockwise(
            entry[f"state{number}"], book, blocksize=block
        )
        entry |= {f"state{number}": codes, f"absmax{number}": rest.absmax, f"qmap{number}": book}
        expected.append(bnb.functional.dequantize_blockwise(codes, rest))
    (state,) = resumed(source, saved=saved, codec="fp32").state.values()
    torch.testing.assert_close(state["exp_avg_sq"], expected[1], rtol=1e-6, atol=0)
    # Without a second moment to divide it, a first moment would make the update explode.
    torch.testing.assert_close(state["exp_avg"], expected[0] * (expected[1] > 0), rtol=1e-6, atol=0)


def test_bitsandbytes_adam_keeps_its_decoupled_decay():
    source = train(bnb.optim.Adam8bit(parameters(), **OPTIONS))
    assert next_update_error(resumed(source, Adam8bit, codec="dynamic"), source) < 1e-4


REFUSED = {
    "sgd": (lambda: torch.optim.SGD(parameters(), momentum=0.9), "another rule"),
    "adamax": (lambda: torch.optim.Adamax(parameters()), "another rule"),
    "nadam": (lambda: torch.optim.NAdam(parameters()), "another rule"),
    "l2 decay": (lambda: torch.optim.Adam(parameters(), weight_decay=0.1), "L2 weight decay"),
    "lion": (lambda: bnb.optim.Lion8bit(parameters()), "another rule"),
    "ademamix": (lambda: bnb.optim.AdEMAMix8bit(parameters()), "another rule"),
    "4-bit shapes": (
        lambda: torchao_optim.AdamW4bit(parameters([(128, 64), (67, 71), (30,)])),
        "shape",
    ),
    **{
        f"{name}'s shapes": (lambda cls=cls: cls(parameters([(128, 64), (67, 71), (30,)])), "shape")
        for name, cls in WRITERS.items()
    },
}


@pytest.mark.parametrize(("make", "message"), REFUSED.values(), ids=REFUSED)
def test_another_rule_or_shape_is_refused_and_changes_nothing(make, message):
    saved = through_a_file(train(make()).state_dict())
    optimizer = train(AdamW8bit(parameters(), lr=0.5))
    before = snapshot(optimizer)
    with pytest.raises(CheckpointError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)
