"""What holds for every codec."""

import pytest
import torch

from shardq8.codecs import CODECS, codec_named
from tests.kernels.cases import EACH_CODEC, EACH_RULE_AND_CODEC, over
from tests.kernels.harness import CPU, random


@over(EACH_RULE_AND_CODEC)
def test_zeroed_memory_is_zero_state(case):
    rule, codec = case.variant[:2]
    for slot, values in zip(
        rule.slots, codec.decode(rule, codec.zeros(rule, 300, CPU)), strict=True
    ):
        # The lattice's floor stands for zero.
        zero = 2.0**-120 if codec.name == "lattice" and not slot.signed else 0
        assert values.tolist() == [zero] * 300


@over(EACH_RULE_AND_CODEC)
@pytest.mark.parametrize("size", [0, 1, 256, 700])
def test_encoding_fills_the_declared_fields_and_comes_back_close(case, size):
    rule, codec = case.variant[:2]
    values = random((size,), 0)
    state = [values if slot.signed else values.abs() for slot in rule.slots]
    stored, zeros = codec.encode(rule, state, 0, 1), codec.zeros(rule, size, CPU)
    assert {name: (field.dtype, field.shape) for name, field in stored.items()} == {
        name: (field.dtype, field.shape) for name, field in zeros.items()
    }
    limit = 0.5 if codec.name == "lattice4" else 0.05  # its roots are up to a factor of 2 apart
    for before, after in zip(state, codec.decode(rule, stored), strict=True):
        assert (after - before).norm() <= limit * before.norm()


@over(EACH_CODEC)
def test_bytes_per_weight(case):
    state = case.variant.codec.zeros(case.variant.rule, 2**12, CPU)
    expected = {"fp32": 8, "lattice4": 1.125}.get(case.codec_name, 2.03125)
    assert sum(field.nbytes for field in state.values()) / 2**12 == expected


@pytest.mark.parametrize("name", ["Lattice", None, ["lattice"], torch.float32])
def test_an_unknown_codec_is_refused_with_the_choices(name):
    with pytest.raises(ValueError, match=".*".join(CODECS)):
        codec_named(name)
