"""Update rules as pure fp32 functions: the specification that the kernels are held to."""

from shardq8.rules.adam import Adam
from shardq8.rules.base import Rule, Slot

__all__ = ["Adam", "Rule", "Slot"]
