"""Holds lattice4 to docs/format.md, written out again here one number at a time."""

import numpy as np
import pytest
import torch
from numpy import float32

from shardq8.codecs import CODECS
from shardq8.rules.adam import Adam
from tests.codecs.test_lattice import FLOOR, bits, from_bits

CODEC, RULE = CODECS["lattice4"], Adam()


def encode_block(ms, vs, first, step):
    """Returns the bytes, and the headers of the ratios and of the roots."""
    r = (first * 0xC13FA9A9 + step * 0x9E3779B9) % 2**32
    roots = [np.sqrt(v) if v >= 2.0**-126 else float32(0) for v in vs]
    ratios = [m / max(s, FLOOR) for m, s in zip(ms, roots, strict=True)]

    least, most = min(*ratios, float32(0)), max(*ratios, float32(2.0**-30))
    peak = max(most, -least)
    n = np.floor(peak / (most - least) * float32(15 + 2.0**-10))
    e = max((bits(peak / n * float32(1 + 2.0**-12)) >> 16) + 1, 0x3380)
    inverse, dither = float32(1) / from_bits(e << 16), float32(16 + (r >> 16) / 65536)
    *levels, lowest = (int(u * inverse + dither) - 16 for u in (*ratios, least))

    def point(pattern, k):
        return (pattern + (r >> (32 - k))) >> k

    high = max(*map(bits, roots), bits(2.0**-63))
    low = min((bits(s) for s in roots if s), default=high)
    k = next((k for k in range(18, 24) if point(high, k) - point(low, k) <= 14), 24)
    base = point(high, k) - 15
    cs = [max(point(bits(s), k) - base, 1) if s else 0 for s in roots]

    codes = [16 * (level % 16) + c for level, c in zip(levels, cs, strict=True)]
    return codes, 16 * min(e - 0x3380, 4095) - lowest, (base << (k - 15)) + k - 18


def decode_byte(byte, g, h):
    q, c, b = byte >> 4, byte & 15, g & 15
    u = float32((q + b) % 16 - b) * from_bits(((g >> 4) + 0x3380) << 16)
    s = from_bits(((h >> 3) << 18) + (c << ((h & 7) + 18))) if c else float32(0)
    return u * max(s, FLOOR), s * s


def moments():
    """Blocks with every grid, ratios of one sign and of both, zeros, and a short end."""
    spans = torch.logspace(-2, 1.2, 24)[:, None]
    roots = (spans * torch.randn(24, 32)).clamp(-40, 40).exp2()
    ratios = torch.randn(24, 32) * torch.logspace(-9, 3, 24)[torch.randperm(24), None]
    ratios[1], ratios[2], ratios[3] = ratios[1].abs(), -ratios[2].abs(), 0
    roots[4], roots[5, ::2], roots[6] = 0, 0, roots[6] * 2.0**-61
    return [values.view(-1)[:-5] for values in (ratios * roots, roots * roots)]


@pytest.mark.parametrize(("first", "step"), [(0, 1), (2**33 + 96, 2**32 + 1234)])
def test_it_writes_and_reads_the_documented_bits(first, step):
    state = moments()
    stored = CODEC.encode(RULE, state, first, step)
    codes = stored["moments_codes"].split(32)
    gs, hs = ((stored[f"{slot.name}_scales"].int() & 0xFFFF).tolist() for slot in RULE.slots)
    assert {h & 7 for h in hs} == set(range(7))
    decoded = []
    for block, pair in enumerate(zip(*(values.split(32) for values in state), strict=True)):
        expected = encode_block(*(values.numpy() for values in pair), first + 32 * block, step)
        assert (codes[block].tolist(), gs[block], hs[block]) == expected, block
        decoded += [decode_byte(byte, gs[block], hs[block]) for byte in expected[0]]
    assert torch.equal(torch.stack(CODEC.decode(RULE, stored), dim=1), torch.tensor(decoded))


def test_roots_and_ratios_are_right_on_average():
    roots, ratios = torch.rand(320) + 0.1, torch.randn(320)
    found = []
    for step in range(300):
        m, v = CODEC.decode(RULE, CODEC.encode(RULE, [ratios * roots, roots**2], 0, step))
        found.append(torch.stack([v.sqrt(), m / v.sqrt()]))
    mean_root, mean_ratio = torch.stack(found).mean(0)
    # Rounding to nearest would be off by up to 12%, and by 0.15.
    torch.testing.assert_close(mean_root, roots, rtol=0.01, atol=0)
    torch.testing.assert_close(mean_ratio, ratios, rtol=0, atol=0.01)
