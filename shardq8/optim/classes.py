"""The public optimizers: a rule each, under the arguments of torch's class where it has one."""

from typing import Any

import torch

from shardq8 import rules
from shardq8.optim import arguments
from shardq8.optim.base import Optimizer8bit
from shardq8.optim.saved import CheckpointError
from shardq8.rules.base import Group


class Adam8bit(Optimizer8bit, torch.optim.Adam):
    """torch.optim.Adam with 8-bit state."""

    _rule_name = "adam"
    _marks = ("betas",)

    @classmethod
    def _rule(cls, group: Group) -> rules.Rule:
        return rules.Adam(bool(group["amsgrad"]))

    def _import_group(self, group: dict[str, Any]) -> dict[str, Any]:
        if "maximize" in group and "amsgrad" not in group:  # RAdam's state looks like Adam's
            raise CheckpointError(f"A param group holds {group}: another rule saved it.")
        return super()._import_group(group)


class AdamW8bit(Adam8bit, torch.optim.AdamW):
    """torch.optim.AdamW with 8-bit state."""

    _rule_name = "adamw"

    def _import_group(self, group: dict[str, Any]) -> dict[str, Any]:
        group = super()._import_group(group)
        if group.get("weight_decay") and not group.get("decoupled_weight_decay", True):
            raise CheckpointError(
                "The state was saved by Adam with L2 weight decay, and this optimizer is AdamW."
            )
        return {**group, "decoupled_weight_decay": True}


class SGD8bit(Optimizer8bit, torch.optim.SGD):
    """torch.optim.SGD with 8-bit momentum."""

    _rule_name = "sgd"
    _marks = ("dampening",)
    _lacks_capturable = True

    @classmethod
    def _rule(cls, group: Group) -> rules.Rule:
        return rules.Sgd(bool(group["momentum"]))


class RMSprop8bit(Optimizer8bit, torch.optim.RMSprop):
    """torch.optim.RMSprop with 8-bit state."""

    _rule_name = "rmsprop"
    _marks = ("centered",)

    @classmethod
    def _rule(cls, group: Group) -> rules.Rule:
        return rules.Rmsprop(bool(group["momentum"]), bool(group["centered"]))


class Adagrad8bit(Optimizer8bit, arguments.Adagrad):
    """torch.optim.Adagrad with 8-bit state."""

    _rule_name = "adagrad"
    _marks = ("lr_decay",)
    _lacks_capturable = True

    @classmethod
    def _rule(cls, group: Group) -> rules.Rule:
        return rules.Adagrad()

    def share_memory(self) -> None:
        raise NotImplementedError("Processes cannot share 8-bit state. Use torch.optim.Adagrad.")


class Lion8bit(Optimizer8bit, arguments.Lion):
    """Lion with 8-bit state. Takes `lr=1e-4, betas=(0.9, 0.99), weight_decay=0`."""

    _rule_name = "lion"
    _marks = ("betas",)

    @classmethod
    def _rule(cls, group: Group) -> rules.Rule:
        return rules.Lion()


class AdEMAMix8bit(Optimizer8bit, arguments.AdEMAMix):
    """AdEMAMix with 8-bit state.

    Takes `lr=1e-3, betas=(0.9, 0.999, 0.9999), alpha=5, t_alpha=None, t_beta3=None, eps=1e-8,
    weight_decay=0.01`.
    """

    _rule_name = "ademamix"
    _marks = ("betas", "alpha")

    @classmethod
    def _rule(cls, group: Group) -> rules.Rule:
        return rules.Ademamix()


class LAMB8bit(Optimizer8bit, arguments.LAMB):
    """LAMB with 8-bit state.

    Takes `lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, trust_coefficient=1,
    trust_clip=False`.
    """

    _rule_name = "lamb"
    _marks = ("betas", "trust_clip")

    @classmethod
    def _rule(cls, group: Group) -> rules.Rule:
        return rules.Lamb()


class LARS8bit(Optimizer8bit, arguments.LARS):
    """LARS with 8-bit momentum.

    Takes `lr=1e-3, momentum=0.9, dampening=0, weight_decay=0, nesterov=False,
    trust_coefficient=0.02, trust_clip=False`.
    """

    _rule_name = "lars"
    _marks = ("dampening", "trust_coefficient")

    @classmethod
    def _rule(cls, group: Group) -> rules.Rule:
        return rules.Lars(bool(group["momentum"]))


_CLASSES = (
    Adam8bit,
    AdamW8bit,
    SGD8bit,
    RMSprop8bit,
    Adagrad8bit,
    Lion8bit,
    AdEMAMix8bit,
    LAMB8bit,
    LARS8bit,
)
BY_RULE_NAME: dict[str, type[Optimizer8bit]] = {cls._rule_name: cls for cls in _CLASSES}
