from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardq8.codecs.base import LARGEST_STATE, Codec, Field, reset_unsound
from shardq8.codecs.rounding import bits, from_bits, state_noise
from shardq8.rules import Rule, Slot

FLOOR = 2.0**-60
_FINEST, _COARSEST = 8, 20
# In a grid of roots this shift stands for a step between the two coarsest, which an outlier of a
# million needs.
_BETWEEN, _BETWEEN_STEP = 21, 3 << 18


class Lattice(Codec):
    """Square roots on a fixed lattice, and ratios to them, both dithered.

    Round-to-nearest stalls a slow average, and two moments rounded apart give a poor ratio. So a
    second moment v is stored as s = sqrt(v), on a grid of float bit patterns whose points stay put
    from step to step, and a first moment m as the bounded ratio m / s, linearly.

    A signed slot with no such bound goes on a lattice that is linear up to the block's typical
    magnitude and logarithmic above it. On a linear one, dither would give the neighbours of an
    outlier kicks of the outlier's size.
    """

    name = "lattice"
    native = "Lattice"
    block = 128

    def slot_fields(self, slot: Slot) -> tuple[Field, ...]:
        codes = torch.int8 if slot.signed else torch.uint8
        scales = torch.bfloat16 if slot.bounded else torch.int16
        return (
            Field(f"{slot.name}_codes", codes, "codes"),
            Field(f"{slot.name}_scales", scales, "scales", self.block),
        )

    def decode(self, rule: Rule, stored: Mapping[str, Tensor]) -> list[Tensor]:
        plain = []
        for slot in rule.slots:
            codes, scales = (stored[field.name] for field in self.slot_fields(slot))
            decode = _DECODERS[slot.signed, slot.bounded]
            plain.append(decode(self.blocks(codes), scales[:, None]).view(-1)[: codes.numel()])
        state = []
        for slot, values in zip(rule.slots, plain, strict=True):
            if not slot.signed:
                state.append(values * values)
            else:
                state.append(
                    values if slot.relative_to is None else values * plain[slot.relative_to]
                )
        return state

    def encode(
        self, rule: Rule, state: Sequence[Tensor], first: int, step: int
    ) -> dict[str, Tensor]:
        count = state[0].numel()
        noise = self.blocks(state_noise(first, count, step, state[0].device))
        plain = [
            self.blocks(values) if slot.signed else exact_root(self.blocks(values)).clamp(min=FLOOR)
            for slot, values in zip(rule.slots, reset_unsound(rule, state), strict=True)
        ]
        stored = {}
        for slot, values in zip(rule.slots, plain, strict=True):
            if slot.relative_to is not None:
                values = values / plain[slot.relative_to]
            codes, scales = _ENCODERS[slot.signed, slot.bounded](values, noise)
            codes_field, scales_field = self.slot_fields(slot)
            stored[codes_field.name] = codes.view(-1)[:count].to(codes_field.dtype)
            stored[scales_field.name] = scales.view(-1).to(scales_field.dtype)
        return stored


def exact_root(values: Tensor) -> Tensor:
    """Takes a correctly rounded root. On some processors torch's is not, and would change codes."""
    return values.double().sqrt().float() if values.is_cpu else values.sqrt()


def _unpack(headers: Tensor) -> tuple[Tensor, Tensor]:
    return ((headers.int() & 0xFFFF) >> 4) << 19, (headers.int() & 15) + _FINEST


def _pack(low: Tensor, shift: Tensor) -> Tensor:
    return (low >> 19 << 4) | (shift - _FINEST)


def _decode_roots(codes: Tensor, headers: Tensor) -> Tensor:
    low, shift = _unpack(headers)
    step = torch.where(shift == _BETWEEN, _BETWEEN_STEP, 1 << shift)
    return torch.where(codes == 0, FLOOR, from_bits(low + (codes.int() - 1) * step))


def _encode_roots(roots: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    points, live = bits(roots), roots > FLOOR
    most = points.amax(dim=1, keepdim=True)
    low = torch.where(live, points, most).amin(dim=1, keepdim=True) >> 19 << 19

    # The finest grid that spans the block; failing that, the coarsest that reaches its top.
    reaches = 254 << torch.arange(_FINEST, _COARSEST, device=roots.device)
    shift = _FINEST + (most - low > reaches).sum(dim=1, keepdim=True)
    top = (most + (1 << _COARSEST) - 1) >> _COARSEST
    coarse_low = torch.maximum(low >> _COARSEST, top - 254) << _COARSEST
    between_low = low - low % (2 * _BETWEEN_STEP)
    is_between = (shift == _COARSEST) & (most - between_low <= 254 * _BETWEEN_STEP)
    low = torch.where(is_between, between_low, torch.where(shift == _COARSEST, coarse_low, low))

    step = torch.where(is_between, _BETWEEN_STEP, 1 << shift)
    dither = torch.where(is_between, 3 * (noise >> 14), noise >> (32 - shift))
    codes = 1 + (torch.maximum(points, low) - low + dither) // step
    return torch.where(live, codes, 0), _pack(low, shift.masked_fill(is_between, _BETWEEN))


def _decode_ratios(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.float() * (scales.float() * (1 / 127))


def _encode_ratios(ratios: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    most = ratios.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
    scales = from_bits((bits(most) + 0xFFFF) >> 16 << 16)  # rounded up to bf16
    fixed_point = (ratios * (torch.full_like(scales, 127 * 65536) / scales)).round().int()
    return ((fixed_point + (noise >> 16)) >> 16).clamp(-128, 127), scales


def _decode_unbounded(codes: Tensor, headers: Tensor) -> Tensor:
    low, shift = _unpack(headers)
    return (from_bits(low + (codes.int().abs() << shift)) - from_bits(low)).copysign(codes)


def _encode_unbounded(values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    magnitudes = values.abs().clamp(max=LARGEST_STATE)
    exponents = bits(magnitudes) >> 23
    count = (exponents > 0).sum(dim=1, keepdim=True).clamp(min=1)
    mean = (exponents.sum(dim=1, keepdim=True) + count // 2) // count
    # One code per octave must still reach the top.
    low = torch.maximum(mean + 1, exponents.amax(dim=1, keepdim=True) - 125).clamp(27, 253) << 23

    offsets = bits(magnitudes + from_bits(low)) - low
    reaches = 127 << torch.arange(_FINEST, 23, device=values.device)
    shift = _FINEST + (offsets.amax(dim=1, keepdim=True) > reaches).sum(dim=1, keepdim=True)
    offsets = torch.where(values < 0, -offsets, offsets)
    return (offsets + (noise >> (32 - shift))) >> shift, _pack(low, shift)


# By whether a slot is signed, and bounded.
_DECODERS = {
    (False, False): _decode_roots,
    (True, True): _decode_ratios,
    (True, False): _decode_unbounded,
}
_ENCODERS = {
    (False, False): _encode_roots,
    (True, True): _encode_ratios,
    (True, False): _encode_unbounded,
}
