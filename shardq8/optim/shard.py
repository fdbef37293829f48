from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardq8.codecs import CORRECTION, FP32, Codec
from shardq8.kernels.interface import Segment, Variant
from shardq8.optim import noise
from shardq8.optim.pinned import Slabs
from shardq8.optim.placement.base import Placement
from shardq8.rules import Rule
from shardq8.rules.muon import MuonWeights


@dataclass(frozen=True, eq=False, slots=True)
class Shard:
    """What this rank owns of one parameter, and how that is stored and stepped."""

    param: Tensor
    name: str | None
    position: int
    """Its place among the optimizer's parameters, which seeds the rounding noise."""
    group: int
    rule: Rule
    codec: Codec
    corrected: bool
    """Whether the state holds what its 16-bit weights lack."""
    stochastic: bool
    backend: str
    placement: Placement
    slabs: Slabs | None = None
    """With `offload`, where a GPU's parameter gets the pinned memory for its state."""

    @property
    def label(self) -> str:
        return label_for(self.name, self.position, self.param.size())

    @property
    def device(self) -> torch.device:
        """Where the weights are stepped. With `offload="all"` that is the host."""
        return self.placement.local(self.param).device

    @property
    def offloaded_from(self) -> torch.device | None:
        """The GPU that steps this parameter, if its state is on the host."""
        return self.slabs.gpu if self.slabs else None

    @property
    def state_device(self) -> torch.device:
        """Where the state's value for each weight lives. Scales and the count stay on `device`."""
        return torch.device("cpu") if self.slabs else self.device

    @property
    def state_bytes(self) -> int:
        """Counts the bytes of state that live on `state_device`."""
        fields = [*self.codec.fields(self.rule), *[CORRECTION] * self.corrected]
        count = self.placement.stop - self.placement.start
        return sum(count * field.dtype.itemsize for field in fields if field.kind != "scales")

    def variant(self, grad: torch.dtype) -> Variant:
        """Names the kernel that writes the weights. For Muon it only adds a finished update."""
        rule, codec = (MuonWeights(), FP32) if self.rule.needs_matrices else (self.rule, self.codec)
        return Variant(rule, codec, self.param.dtype, grad, self.stochastic, self.corrected)

    def segment(self, weight: Tensor, stored: Mapping[str, Tensor], variant: Variant) -> Segment:
        place, at = self.placement, self.position
        origin, seed = place.origin(self.param), noise.seed(at, stored)
        return Segment(weight, stored, variant, place.start, place.stop, seed, at, origin)


def label_for(name: str | None, position: int, shape: Sequence[int]) -> str:
    """Returns the words by which messages speak of a parameter."""
    return f"parameter {name!r}" if name else f"parameter {position} (shape {list(shape)})"
