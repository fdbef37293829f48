from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardq8.codecs.base import Codec, Field
from shardq8.rules import Rule, Slot


class Fp32(Codec):
    """Unquantized state, under torch.optim's names."""

    name = "fp32"
    native = "Fp32"
    # Elements share no scale. Cutting at multiples of 256 bytes only keeps shards aligned.
    block = 64

    def slot_fields(self, slot: Slot) -> tuple[Field, ...]:
        return (Field(slot.name, torch.float32, "fp32"),)

    def decode(self, rule: Rule, stored: Mapping[str, Tensor]) -> list[Tensor]:
        return [stored[slot.name] for slot in rule.slots]

    def encode(
        self, rule: Rule, state: Sequence[Tensor], first: int, step: int
    ) -> dict[str, Tensor]:
        return {slot.name: values for slot, values in zip(rule.slots, state, strict=True)}
