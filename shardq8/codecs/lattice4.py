from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardq8.codecs.base import Codec, Field, reset_unsound
from shardq8.codecs.lattice import FLOOR, exact_root
from shardq8.codecs.rounding import bits, from_bits, state_noise
from shardq8.rules import Rule, Slot
from shardq8.rules.adam import Adam
from shardq8.rules.base import Floats, State

CODES = "moments_codes"
_FINEST, _COARSEST = 18, 24
_LEAST_UNIT = (127 - 24) << 7  # as bfloat16
# A little over 15 and 1, so that rounding errors can neither waste a level nor need a 17th.
_STEPS, _MARGIN = 15 + 2.0**-10, 1 + 2.0**-12


class Lattice4(Codec):
    """Both of Adam's moments in one byte: 4 bits for s = sqrt(v), and 4 for the ratio m / s.

    As in `Lattice`, roots lie on a grid of float bit patterns whose points stay put, ratios are
    linear, and both are dithered. With so few levels none can be spared, so a whole block shares
    its dither. Rounding then keeps the order of its values, and the levels can be fitted to where
    the smallest and the largest actually land.
    """

    name = "lattice4"
    native = "Lattice4"
    block = 32
    only_for = "Adam and AdamW without amsgrad"

    def suits(self, rule: Rule) -> bool:
        return rule == Adam()

    def slot_fields(self, slot: Slot) -> tuple[Field, ...]:
        scales = Field(f"{slot.name}_scales", torch.int16, "scales", self.block)
        return (Field(CODES, torch.uint8, "codes"), scales) if slot.signed else (scales,)

    def decode(self, rule: Rule, stored: Mapping[str, Tensor]) -> list[Tensor]:
        flat, *scales = (stored[field.name] for field in self.fields(rule))
        ratio_headers, root_headers = (each.int()[:, None] & 0xFFFF for each in scales)
        codes = self.blocks(flat).int()
        ratios = _decode_ratios(codes >> 4, ratio_headers)
        roots = _decode_roots(codes & 15, root_headers)
        state = ratios * roots.clamp(min=FLOOR), roots * roots
        return [values.view(-1)[: flat.numel()] for values in state]

    def update(
        self,
        rule: Rule,
        weight: Tensor,
        grad: Tensor,
        stored: Mapping[str, Tensor],
        lr: float,
        hyper: Floats,
        step: int,
    ) -> tuple[Tensor, State]:
        """Allows for roots that lie two steps too low on their grid, since roundings add up."""
        assert isinstance(rule, Adam)
        shifts = (stored[self.fields(rule)[-1].name].int() & 7) + _FINEST
        slack = from_bits((127 << 23) + (2 << shifts)).repeat_interleave(self.block)[: len(weight)]
        return rule.cautious_update(weight, grad, self.decode(rule, stored), lr, hyper, step, slack)

    def encode(
        self, rule: Rule, state: Sequence[Tensor], first: int, step: int
    ) -> dict[str, Tensor]:
        count = state[0].numel()
        m, v = map(self.blocks, reset_unsound(rule, state))
        noise = state_noise(first, count, step, m.device, every=self.block)[:, None]
        roots = exact_root(v.where(v >= 2.0**-126, 0.0))  # kernels flush denormals
        ratio_codes, ratio_headers = _encode_ratios(m / roots.clamp(min=FLOOR), noise)
        root_codes, root_headers = _encode_roots(roots, noise)
        tensors = (ratio_codes << 4 | root_codes).view(-1)[:count], ratio_headers, root_headers
        pairs = zip(self.fields(rule), tensors, strict=True)
        return {field.name: values.view(-1).to(field.dtype) for field, values in pairs}


def _decode_ratios(codes: Tensor, headers: Tensor) -> Tensor:
    below = headers & 15
    return (((codes + below) & 15) - below) * from_bits((headers >> 4) + _LEAST_UNIT << 16)


def _encode_ratios(ratios: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Codes count units, modulo 16. The header says how many of the 16 levels are negative."""
    least = ratios.amin(dim=1, keepdim=True).clamp(max=0)
    most = ratios.amax(dim=1, keepdim=True).clamp(min=2.0**-30)
    # The peak gets a level of its own, or dither would carry it past the bound of Adam's updates.
    peak = torch.maximum(most, -least)
    steps = (peak / (most - least) * _STEPS).floor()
    unit = ((bits(peak / steps * _MARGIN) >> 16) + 1).clamp(min=_LEAST_UNIT)
    inverse, dither = 1 / from_bits(unit << 16), 16 + (noise >> 16) / 65536
    below = 16 - (least * inverse + dither).int()
    return (ratios * inverse + dither).int() & 15, (unit - _LEAST_UNIT).clamp(max=4095) << 4 | below


def _decode_roots(codes: Tensor, headers: Tensor) -> Tensor:
    points = (headers >> 3 << _FINEST) + (codes << (headers & 7) + _FINEST)
    return from_bits(points.where(codes != 0, 0))


def _encode_roots(roots: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    points = bits(roots)
    most = points.amax(dim=1, keepdim=True).clamp(min=(127 - 63) << 23)
    least = points.where(points != 0, most).amin(dim=1, keepdim=True)

    def rounded(values: Tensor, shift: Tensor) -> Tensor:
        return (values + (noise >> 32 - shift).int()) >> shift

    # The finest grid that holds the block; failing that, the coarsest, whose bottom raises it.
    shifts = torch.arange(_FINEST, _COARSEST, dtype=torch.int32, device=roots.device)
    too_fine = rounded(most, shifts) - rounded(least, shifts) > 14
    shift = _FINEST + too_fine.sum(dim=1, keepdim=True, dtype=torch.int32)
    base = rounded(most, shift) - 15
    codes = (rounded(points, shift) - base).clamp(min=1).where(points != 0, 0)
    return codes, base << (shift - _FINEST + 3) | (shift - _FINEST)
