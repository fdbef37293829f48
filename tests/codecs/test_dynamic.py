import pytest
import torch

from shardq8.codecs import CODECS
from shardq8.codecs.dynamic import code_book
from shardq8.rules.adam import Adam

CODEC, RULE = CODECS["dynamic"], Adam()


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("module", ["bitsandbytes.functional", "torchao.optim.quant_utils"])
def test_the_code_book_is_the_one_in_other_libraries(module, signed):
    theirs = torch.as_tensor(pytest.importorskip(module).create_dynamic_map(signed=signed))
    ulps = code_book(signed).view(torch.int32) - theirs.float().view(torch.int32)
    assert ulps.abs().max() <= 2


def test_the_code_book_has_its_landmarks():
    signed, unsigned = code_book(True), code_book(False)
    assert (signed[127], signed[255], unsigned[0], unsigned[255]) == (0, 1, 0, 1)
    assert torch.equal(signed[:127], -signed[128:255].flip(0))


def test_each_value_gets_the_nearest_code_of_its_own_block():
    generator = torch.Generator().manual_seed(0)
    size = 40 * 256 + 77
    block_scales = torch.logspace(-20, 20, 41).repeat_interleave(256)[:size]
    second = 10 ** (-9 * torch.rand(size, generator=generator)) * block_scales
    second[::50] = 0
    first = second * torch.randn(size, generator=generator).sign()
    stored = CODEC.encode(RULE, [first, second], 0, 1)
    decoded = CODEC.decode(RULE, stored)

    for slot, values, result in zip(RULE.slots, (first, second), decoded, strict=True):
        scales = torch.stack([block.abs().max() for block in values.split(256)])
        assert torch.equal(stored[f"{slot.name}_scales"], scales)
        candidates = scales.double().repeat_interleave(256)[:size, None] * code_book(slot.signed)
        distances = (candidates - values[:, None]).abs()
        if not slot.signed:
            distances[values > 0, 0] = torch.inf  # a second moment never rounds to zero
        excess = (result.double() - values).abs() - distances.amin(dim=1)
        assert (excess <= 3e-7 * values.abs() + 3e-7 * result.abs()).all()
    assert torch.equal(decoded[1] == 0, second == 0)


def test_every_code_survives_a_round_trip():
    stored = {}
    for slot in RULE.slots:
        stored[f"{slot.name}_codes"] = torch.arange(256, dtype=torch.uint8)
        stored[f"{slot.name}_scales"] = torch.tensor([0.37])
    again = CODEC.encode(RULE, CODEC.decode(RULE, stored), 0, 1)
    torch.testing.assert_close(again, stored, rtol=0, atol=0)
