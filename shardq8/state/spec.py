from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardq8.backends.work import Variant
from shardq8.codecs import Codec
from shardq8.placement.base import Placement
from shardq8.rules import Rule


@dataclass(frozen=True, eq=False, slots=True)
class ParamSpec:
    """All that has been decided about one parameter."""

    param: Tensor
    name: str | None
    position: int
    """Among the optimizer's parameters. It seeds the rounding noise, so a resume depends on it."""
    group: int
    rule: Rule
    codec: Codec
    corrected: bool
    """Whether the state holds what its 16-bit weights lack."""
    stochastic: bool
    backend: str
    placement: Placement

    @property
    def label(self) -> str:
        return label(self.name, self.position, self.param.size())

    def variant(self, grad: torch.dtype) -> Variant:
        weight = self.param.dtype
        return Variant(self.rule, self.codec, weight, grad, self.stochastic, self.corrected)


def label(name: str | None, position: int, shape: Sequence[int]) -> str:
    """How messages speak of a parameter."""
    return f"parameter {name!r}" if name else f"parameter {position} (shape {list(shape)})"
