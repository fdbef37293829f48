"""Update rules as pure fp32 functions: the specification that the kernels are held to."""

from shardq8.rules.base import Layerwise, Rule, Slot

__all__ = ["Layerwise", "Rule", "Slot"]
