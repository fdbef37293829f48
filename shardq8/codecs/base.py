from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from shardq8.rules import Rule, Slot
from shardq8.rules.base import Floats, State

LARGEST_STATE = 2.0**126


class Field(NamedTuple):
    """One flat tensor of a parameter's state."""

    name: str
    dtype: torch.dtype
    kind: Literal["codes", "scales", "fp32"]
    covers: int = 1
    """How many weights share an entry."""

    def length(self, weights: int) -> int:
        return -(-weights // self.covers)

    def zeros(self, weights: int, device: torch.device) -> Tensor:
        return torch.zeros(self.length(weights), dtype=self.dtype, device=device)

    def entries(self, start: int, stop: int) -> slice:
        """Returns the entries for a range of weights that starts on a block edge, or is empty."""
        return slice(self.length(start), self.length(stop))


@dataclass(frozen=True)
class Codec(ABC):
    """Stores a rule's slots for consecutive whole blocks. The last block may be short."""

    name: ClassVar[str]
    native: ClassVar[str]
    """The C++ type in csrc/codecs that does the same."""
    block: ClassVar[int]
    """So many weights share a scale. A shard must start at a multiple of it."""
    only_for: ClassVar[str] = ""
    """If the codec suits only some rules, this names them for an error message."""

    def suits(self, rule: Rule) -> bool:
        return True

    @abstractmethod
    def slot_fields(self, slot: Slot) -> tuple[Field, ...]:
        """Returns a slot's field of codes, unless it shares an earlier one, and then its scales."""

    @abstractmethod
    def decode(self, rule: Rule, stored: Mapping[str, Tensor]) -> list[Tensor]:
        """Returns one flat fp32 tensor for each slot."""

    @abstractmethod
    def encode(
        self, rule: Rule, state: Sequence[Tensor], first: int, step: int
    ) -> dict[str, Tensor]:
        """Returns the fields for state that begins at index `first` of the whole parameter."""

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
        """Applies the rule to the stored state, and returns the new weight and fp32 state."""
        return rule.update(weight, grad, self.decode(rule, stored), lr, hyper, step)

    def fields(self, rule: Rule) -> list[Field]:
        return [field for slot in rule.slots for field in self.slot_fields(slot)]

    def zeros(self, rule: Rule, weights: int, device: torch.device) -> dict[str, Tensor]:
        """Returns the initial state, which in every codec is zeroed memory."""
        return {field.name: field.zeros(weights, device) for field in self.fields(rule)}

    def blocks(self, flat: Tensor) -> Tensor:
        """Reshapes the values to one block per row, padded with zeros."""
        return torch.nn.functional.pad(flat, (0, -flat.numel() % self.block)).view(-1, self.block)


CORRECTION = Field("weight_correction", torch.int16, "codes")
"""This field holds the bits that make a 16-bit weight an fp32 master weight, in every codec."""


def reset_unsound(rule: Rule, state: Sequence[Tensor]) -> list[Tensor]:
    """Zeroes the state of weights where it has overflowed, before it can spoil a block's scale."""
    # A relative slot never overflows before its base.
    bases = [x for slot, x in zip(rule.slots, state, strict=True) if slot.relative_to is None]
    sound = torch.stack(bases).abs().amax(dim=0) <= LARGEST_STATE
    return [torch.where(sound, values, 0.0) for values in state]
