import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardq8.codecs.base import Codec, Field, reset_unsound
from shardq8.rules import Rule, Slot


@functools.cache
def code_book(signed: bool) -> Tensor:
    """The 256 values of the dynamic data type, ascending. The signed book has no -1."""
    magnitudes = []
    for decade in range(7):
        bins = 2**decade if signed else 2 ** (decade + 1)
        magnitudes += [10.0 ** (decade - 6) * (0.1 + 0.9 * (i + 0.5) / bins) for i in range(bins)]
    negatives = [-magnitude for magnitude in magnitudes] if signed else []
    values = sorted([*negatives, 0.0, *magnitudes, 1.0])
    return torch.tensor(values, dtype=torch.float32, device="cpu")


class Dynamic(Codec):
    """Block-wise dynamic quantization (Dettmers et al., arXiv 2110.02861).

    Each block is divided by its largest magnitude, and rounded to the nearest value of a code book.
    """

    name = "dynamic"
    native = "Dynamic"
    block = 256

    def slot_fields(self, slot: Slot) -> tuple[Field, ...]:
        return (
            Field(f"{slot.name}_codes", torch.uint8, "codes"),
            Field(f"{slot.name}_scales", torch.float32, "scales", self.block),
        )

    def decode(self, rule: Rule, stored: Mapping[str, Tensor]) -> list[Tensor]:
        state = []
        for slot in rule.slots:
            codes, scales = (stored[field.name] for field in self.slot_fields(slot))
            values = code_book(slot.signed).to(codes.device)[self.blocks(codes).int()]
            state.append((values * scales[:, None]).view(-1)[: codes.numel()])
        return state

    def encode(
        self, rule: Rule, state: Sequence[Tensor], first: int, step: int
    ) -> dict[str, Tensor]:
        stored = {}
        for slot, flat in zip(rule.slots, reset_unsound(rule, state), strict=True):
            values = self.blocks(flat)
            scales = values.abs().amax(dim=1)
            book = code_book(slot.signed).to(flat.device)
            normalised = values / scales.clamp(min=2.0**-126)[:, None]
            codes = torch.bucketize(normalised, (book[:-1] + book[1:]) / 2, out_int32=True)
            if not slot.signed:
                # A second moment rounded to zero would leave eps alone to divide the first.
                codes = torch.where(values > 0, codes.clamp(min=1), 0)
            codes_field, scales_field = self.slot_fields(slot)
            stored[codes_field.name] = codes.view(-1)[: flat.numel()].to(torch.uint8)
            stored[scales_field.name] = scales
        return stored
