"""Holds the lattice codec to its format, written out again here one number at a time."""

import math

import numpy as np
import pytest
import torch
from numpy import float32

from shardq8.codecs import CODECS
from shardq8.rules.adam import Adam
from shardq8.rules.sgd import Sgd

CODEC, RULE = CODECS["lattice"], Adam()
FLOOR = float32(2.0**-60)
STEPS = {k: 2**k for k in range(8, 21)} | {21: 3 * 2**18}


def bits(number):
    return int(float32(number).view(np.uint32))


def from_bits(pattern):
    return np.uint32(pattern).view(float32)


def round_down(number, power):
    return number // 2**power * 2**power


def round_up(number, power):
    return -round_down(-number, power)


def encode_block(ms, vs, first, step):
    """Returns the codes q and c, the scale A, the grid's origin L and its exponent k."""
    roots = [max(np.sqrt(v), FLOOR) if np.isfinite(v) else FLOOR for v in vs]
    ratios = [m / s if np.isfinite(v) else 0 for m, v, s in zip(ms, vs, roots, strict=True)]
    dithers = [((first + i) * 0xC13FA9A9 + step * 0x9E3779B9) % 2**32 for i in range(len(vs))]

    high = max(map(bits, roots))
    low = round_down(min((bits(s) for s in roots if s > FLOOR), default=high), 19)
    k = min(max(math.ceil(math.log2(max(high - low, 1) / 254)), 8), 20)
    if k == 20 and high - (low - low % (3 * 2**19)) <= 254 * STEPS[21]:
        k, low = 21, low - low % (3 * 2**19)
    elif k == 20:
        low = max(round_down(low, 20), round_up(high, 20) - 254 * 2**20)
    cs = [
        0
        if s == FLOOR
        else 1
        + (max(bits(s), low) - low + (3 * (r >> 14) if k == 21 else r >> (32 - k))) // STEPS[k]
        for s, r in zip(roots, dithers, strict=True)
    ]

    scale = from_bits(round_up(bits(max(*map(abs, ratios), 1e-30)), 16))
    to_fixed = float32(127 * 65536) / scale
    qs = [
        min(max((round(float(u * to_fixed)) + (r >> 16)) >> 16, -128), 127)
        for u, r in zip(ratios, dithers, strict=True)
    ]
    return qs, cs, scale, low, k


def decode_block(qs, cs, scale, low, k):
    roots = np.array([FLOOR if c == 0 else from_bits(low + (c - 1) * STEPS[k]) for c in cs], float)
    return np.array(qs) * (float(scale) / 127) * roots, roots * roots


def moments():
    """Blocks for every grid exponent, for each special value, and a short one."""
    generator = torch.Generator().manual_seed(0)
    # Roots whose bits span 200 steps of each grid. The widest is more than the coarsest reaches.
    steps = [2**7, *STEPS.values(), 2**21]
    offsets = [torch.randint(200 * step, (128,), generator=generator) for step in steps]
    second = [(bits(2.0**-30) + offset).int().view(torch.float32) ** 2 for offset in offsets]
    special = torch.rand(128, generator=generator)
    special[:5] = torch.tensor([0, 2.0**-120, 1e-37, torch.inf, torch.nan])
    second = torch.cat([*second, special, torch.zeros(128), special[5:50] * 1e30])
    return second.sqrt() * torch.randn(len(second), generator=generator), second


@pytest.mark.parametrize(("first", "step"), [(0, 1), (2**33 + 384, 123_456)])
def test_the_codec_follows_the_format(first, step):
    state = moments()
    stored = CODEC.encode(RULE, state, first, step)
    decoded = CODEC.decode(RULE, stored)
    exponents = set()

    for block, begin in enumerate(range(0, len(state[0]), 128)):
        part = slice(begin, begin + 128)
        encoded = encode_block(*(slot[part].numpy() for slot in state), first + begin, step)
        qs, cs, scale, low, k = encoded
        assert stored["exp_avg_codes"][part].tolist() == qs
        assert stored["exp_avg_sq_codes"][part].tolist() == cs
        assert float(stored["exp_avg_scales"][block]) == scale
        assert divmod(int(stored["exp_avg_sq_scales"][block]) % 2**16, 16) == (low >> 19, k - 8)
        for ours, expected in zip(decoded, decode_block(*encoded), strict=True):
            np.testing.assert_allclose(ours[part].numpy(), expected, rtol=3e-7, atol=1e-44)
        exponents.add(k)
    assert exponents == set(STEPS)


def test_roots_on_the_lattice_stay_put_under_any_dither():
    """Even the smallest dither, which turns a root that is one bit short into the code below."""
    state = CODEC.decode(RULE, CODEC.encode(RULE, moments(), 0, 1))
    for step in range(2, 200):
        again = CODEC.decode(RULE, CODEC.encode(RULE, state, 0, step))
        assert torch.equal(again[1], state[1])


def test_a_slow_average_keeps_moving():
    """Each step changes v by far less than a code, so rounding to nearest would freeze it."""
    start = torch.logspace(-8, 0, 128)
    first, second = torch.zeros(128), start
    for step in range(1, 701):
        first, second = CODEC.decode(RULE, CODEC.encode(RULE, [first, second * 0.999], 0, step))
    assert (second / start).mean() == pytest.approx(0.999**700, rel=0.05)


def encode_unbounded_block(values, first, step):
    """Returns the codes, the exponent field e of the grid's origin, and its exponent k."""
    exponents = [bits(abs(x)) >> 23 for x in values if bits(abs(x)) >> 23]
    mean = math.floor(np.mean(exponents) + 0.5) if exponents else 0
    e = min(max(mean + 1, max(exponents, default=0) - 125, 27), 253)
    offsets = [int(np.sign(x)) * (bits(abs(x) + from_bits(e << 23)) - (e << 23)) for x in values]
    k = next(k for k in range(8, 24) if max(map(abs, offsets)) <= 127 * 2**k)
    dithers = [((first + i) * 0xC13FA9A9 + step * 0x9E3779B9) % 2**32 for i in range(len(values))]
    return [(d + (r >> (32 - k))) >> k for d, r in zip(offsets, dithers, strict=True)], e, k


def test_a_signed_slot_without_a_bound_follows_the_format():
    blocks = torch.randn(7, 128) * torch.tensor([1, 1, 1, 1e-30, 0, 1e-36, 1e36])[:, None]
    blocks[1, ::2], blocks[2, 5], blocks[3, 9] = 0, 1e9, -8e37
    stored = CODEC.encode(Sgd(), [blocks.view(-1)], 256, 77)
    (decoded,) = CODEC.decode(Sgd(), stored)
    for block, values in enumerate(blocks.numpy()):
        codes, e, k = encode_unbounded_block(values, 256 + 128 * block, 77)
        assert stored["momentum_buffer_codes"].view(7, 128)[block].tolist() == codes
        assert int(stored["momentum_buffer_scales"][block]) % 2**16 == (e << 8) + k - 8
        sizes = [from_bits((e << 23) + (abs(c) << k)) - from_bits(e << 23) for c in codes]
        assert decoded.view(7, 128)[block].tolist() == (np.sign(codes) * sizes).tolist()
