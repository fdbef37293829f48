"""What a back end is asked to do."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardq8.codecs import Codec
from shardq8.rules import Rule

NATIVE_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class BackendError(RuntimeError):
    """A kernel cannot be built or loaded, or fails its self-check."""


class Variant(NamedTuple):
    """All that a kernel is specialised for."""

    rule: Rule
    codec: Codec
    weight: torch.dtype
    grad: torch.dtype
    stochastic: bool = False
    """Whether 16-bit weights are rounded stochastically."""

    @property
    def rounds_stochastically(self) -> bool:
        """fp32 weights have nothing to round."""
        return self.stochastic and self.weight != torch.float32

    def defines(self) -> list[str]:
        return [
            f"-DSQ_RULE={self.rule.native}",
            f"-DSQ_CODEC={self.codec.native}",
            f"-DSQ_WEIGHT={NATIVE_DTYPES[self.weight]}",
            f"-DSQ_GRAD={NATIVE_DTYPES[self.grad]}",
            f"-DSQ_STOCHASTIC={int(self.rounds_stochastically)}",
        ]


class Hyper(NamedTuple):
    """One param group's settings for one step."""

    lr: float | Tensor
    rest: tuple[float, ...]


class Segment:
    """A run of whole blocks of one parameter, with its state. It may be empty.

    It records the state's addresses, so whoever keeps one must replace it when they change.
    """

    __slots__ = ("count", "fixed_words", "seed", "start", "state", "weight")

    def __init__(
        self,
        weight: Tensor,
        state: Mapping[str, Tensor],
        variant: Variant,
        start: int,
        stop: int,
        seed: int,
    ) -> None:
        self.weight, self.state = weight, state
        self.start, self.count, self.seed = start, stop - start, seed
        addresses = [0] * 6
        for index, slot in enumerate(variant.rule.slots):
            for part, field in enumerate(variant.codec.slot_fields(slot)):
                addresses[2 * index + part] = state[field.name].data_ptr()
        # The end of this segment's row in csrc/table.h.
        self.fixed_words = (start, self.count, seed, state["step"].data_ptr(), *addresses)


Work = Sequence[tuple[Segment, Tensor, Hyper]]
"""Each segment with its gradient: the whole parameter's, or a flat one for the segment alone."""

Kernel = Callable[[Work], None]
"""Counts a step for every segment, and updates its weights and state in place."""
