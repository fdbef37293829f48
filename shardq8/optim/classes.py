"""The public optimizers: a rule each, under the arguments of torch's class."""

from collections.abc import Mapping
from typing import Any

import torch

from shardq8 import rules
from shardq8.optim.base import Optimizer8bit
from shardq8.optim.saved import CheckpointError


class Adam8bit(Optimizer8bit, torch.optim.Adam):
    """torch.optim.Adam with 8-bit state."""

    _rule_name = "adam"
    _default_codec = "lattice"

    @classmethod
    def _rule(cls, group: Mapping[str, Any]) -> rules.Rule:
        return rules.Adam(bool(group["amsgrad"]))

    def _import_group(self, group: dict[str, Any], from_bitsandbytes: bool) -> dict[str, Any]:
        if len(group.get("betas", ())) != 2:
            raise CheckpointError(
                "The param groups do not have two betas: another rule saved them."
            )
        # bitsandbytes' Adam decays weights as AdamW does.
        return {**group, "decoupled_weight_decay": True} if from_bitsandbytes else group


class AdamW8bit(Adam8bit, torch.optim.AdamW):
    """torch.optim.AdamW with 8-bit state."""

    _rule_name = "adamw"

    def _import_group(self, group: dict[str, Any], from_bitsandbytes: bool) -> dict[str, Any]:
        group = super()._import_group(group, from_bitsandbytes)
        if group.get("weight_decay") and not group.get("decoupled_weight_decay", True):
            raise CheckpointError(
                "The state was saved by Adam with L2 weight decay, and this optimizer is AdamW."
            )
        return {**group, "decoupled_weight_decay": True}


BY_RULE_NAME = {cls._rule_name: cls for cls in (Adam8bit, AdamW8bit)}
