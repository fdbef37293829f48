from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardq8.codecs.base import Codec, Field, reset_unsound
from shardq8.codecs.rounding import bits, from_bits, state_noise
from shardq8.rules import Rule, Slot

FLOOR = 2.0**-60
_FINEST, _COARSEST = 8, 20


class Lattice(Codec):
    """Square roots on a fixed lattice, and ratios to them, both dithered.

    Round-to-nearest stalls a slow average, and two moments rounded apart give a poor ratio. So a
    second moment v is stored as s = sqrt(v), on a grid of float bit patterns whose points stay put
    from step to step, and a first moment m as the bounded ratio m / s, linearly.
    """

    name = "lattice"
    native = "Lattice"
    block = 128

    def slot_fields(self, slot: Slot) -> tuple[Field, ...]:
        codes, scales = (torch.int8, torch.bfloat16) if slot.signed else (torch.uint8, torch.int16)
        return (
            Field(f"{slot.name}_codes", codes, "codes"),
            Field(f"{slot.name}_scales", scales, "scales", self.block),
        )

    def decode(self, rule: Rule, stored: Mapping[str, Tensor]) -> list[Tensor]:
        plain = []
        for slot in rule.slots:
            codes, scales = (stored[field.name] for field in self.slot_fields(slot))
            decode = _decode_ratios if slot.signed else _decode_roots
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
            self.blocks(values) if slot.signed else _root(self.blocks(values)).clamp(min=FLOOR)
            for slot, values in zip(rule.slots, reset_unsound(rule, state), strict=True)
        ]
        stored = {}
        for slot, values in zip(rule.slots, plain, strict=True):
            if slot.relative_to is not None:
                values = values / plain[slot.relative_to]
            codes, scales = (_encode_ratios if slot.signed else _encode_roots)(values, noise)
            codes_field, scales_field = self.slot_fields(slot)
            stored[codes_field.name] = codes.view(-1)[:count].to(codes_field.dtype)
            stored[scales_field.name] = scales.view(-1).to(scales_field.dtype)
        return stored


def _root(values: Tensor) -> Tensor:
    """Correctly rounded. On some processors torch's fp32 root is not, which would change codes."""
    return values.double().sqrt().float() if values.is_cpu else values.sqrt()


def _decode_roots(codes: Tensor, headers: Tensor) -> Tensor:
    low = ((headers.int() & 0xFFFF) >> 4) << 19
    shift = (headers.int() & 15) + _FINEST
    return torch.where(codes == 0, FLOOR, from_bits(low + ((codes.int() - 1) << shift)))


def _encode_roots(roots: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    points, live = bits(roots), roots > FLOOR
    most = points.amax(dim=1, keepdim=True)
    low = torch.where(live, points, most).amin(dim=1, keepdim=True) >> 19 << 19

    # The finest grid that spans the block; failing that, the coarsest that reaches its top.
    reaches = 254 << torch.arange(_FINEST, _COARSEST, device=roots.device)
    shift = _FINEST + (most - low > reaches).sum(dim=1, keepdim=True)
    top = (most + (1 << _COARSEST) - 1) >> _COARSEST
    coarse_low = torch.maximum(low >> _COARSEST, top - 254) << _COARSEST
    low = torch.where(shift == _COARSEST, coarse_low, low)

    codes = 1 + ((torch.maximum(points, low) - low + (noise >> (32 - shift))) >> shift)
    return torch.where(live, codes, 0), (low >> 19 << 4) | (shift - _FINEST)


def _decode_ratios(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.float() * (scales.float() * (1 / 127))


def _encode_ratios(ratios: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    most = ratios.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
    scales = from_bits((bits(most) + 0xFFFF) >> 16 << 16)  # rounded up to bf16
    fixed_point = (ratios * (torch.full_like(scales, 127 * 65536) / scales)).round().int()
    return ((fixed_point + (noise >> 16)) >> 16).clamp(-128, 127), scales
