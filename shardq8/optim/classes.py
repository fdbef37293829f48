"""The public optimizers: a rule each, under the arguments of torch's class where it has one."""

from typing import Any

import torch

from shardq8.errors import CheckpointError
from shardq8.optim import arguments, signatures
from shardq8.optim.family import Family, from_another_rule
from shardq8.optim.optimizer import Optimizer8bit, family_of
from shardq8.optim.update.matrix import MuonUpdater
from shardq8.rules.adagrad import Adagrad
from shardq8.rules.adam import Adam, Lamb
from shardq8.rules.adamax import Adamax
from shardq8.rules.ademamix import Ademamix
from shardq8.rules.base import Group
from shardq8.rules.lion import Lion
from shardq8.rules.muon import Muon
from shardq8.rules.nadam import Nadam
from shardq8.rules.radam import Radam
from shardq8.rules.rmsprop import Rmsprop
from shardq8.rules.sgd import Lars, Sgd

__all__ = [
    "AdEMAMix8bit",
    "Adagrad8bit",
    "Adam8bit",
    "AdamW8bit",
    "Adamax8bit",
    "LAMB8bit",
    "LARS8bit",
    "Lion8bit",
    "Muon8bit",
    "NAdam8bit",
    "RAdam8bit",
    "RMSprop8bit",
    "SGD8bit",
]


def _adam(group: Group) -> Adam:
    return Adam(bool(group["amsgrad"]))


def _adam_group(group: dict[str, Any]) -> dict[str, Any]:
    if "maximize" in group and "amsgrad" not in group:  # RAdam's state looks like Adam's
        raise from_another_rule(group)
    return group


def _adamw_group(group: dict[str, Any]) -> dict[str, Any]:
    if _adam_group(group).get("weight_decay") and not group.get("decoupled_weight_decay", True):
        raise CheckpointError(
            "The state was saved by Adam with L2 weight decay, and this optimizer is AdamW."
        )
    return {**group, "decoupled_weight_decay": True}


def _radam_group(group: dict[str, Any]) -> dict[str, Any]:
    if "amsgrad" in group or "momentum_decay" in group:  # Adam's or NAdam's
        raise from_another_rule(group)
    return group


class Adam8bit(Optimizer8bit, torch.optim.Adam):
    """torch.optim.Adam with 8-bit state."""

    _family = Family("adam", _adam, ("betas",), _adam_group)


class AdamW8bit(Adam8bit, torch.optim.AdamW):
    """torch.optim.AdamW with 8-bit state."""

    _family = Family("adamw", _adam, ("betas",), _adamw_group)


class NAdam8bit(Optimizer8bit, torch.optim.NAdam):
    """torch.optim.NAdam with 8-bit state."""

    _family = Family("nadam", lambda _: Nadam(), ("betas", "momentum_decay"))


class RAdam8bit(Optimizer8bit, torch.optim.RAdam):
    """torch.optim.RAdam with 8-bit state."""

    _family = Family("radam", lambda _: Radam(), ("betas",), _radam_group)


class Adamax8bit(Optimizer8bit, torch.optim.Adamax):
    """torch.optim.Adamax with 8-bit state."""

    _family = Family("adamax", lambda _: Adamax(), ("betas",))


class Muon8bit(Optimizer8bit, torch.optim.Muon):
    """torch.optim.Muon with 8-bit momentum. Under `shard`, one rank steps each matrix."""

    _family = Family(
        "muon",
        lambda _: Muon(),
        ("ns_steps",),
        added_flags=("capturable", "maximize"),
        updater=MuonUpdater,
    )


class SGD8bit(Optimizer8bit, torch.optim.SGD):
    """torch.optim.SGD with 8-bit momentum."""

    _family = Family(
        "sgd",
        lambda group: Sgd(bool(group["momentum"])),
        ("dampening",),
        added_flags=("capturable",),
    )


class RMSprop8bit(Optimizer8bit, torch.optim.RMSprop):
    """torch.optim.RMSprop with 8-bit state."""

    _family = Family(
        "rmsprop",
        lambda group: Rmsprop(bool(group["momentum"]), bool(group["centered"])),
        ("centered",),
    )


class Adagrad8bit(Optimizer8bit, arguments.Adagrad):
    """torch.optim.Adagrad with 8-bit state."""

    _family = Family("adagrad", lambda _: Adagrad(), ("lr_decay",), added_flags=("capturable",))

    def share_memory(self) -> None:
        raise NotImplementedError("Processes cannot share 8-bit state. Use torch.optim.Adagrad.")


class Lion8bit(Optimizer8bit, arguments.Lion):
    """Lion with 8-bit state."""

    _family = Family("lion", lambda _: Lion(), ("betas",))


class AdEMAMix8bit(Optimizer8bit, arguments.AdEMAMix):
    """AdEMAMix with 8-bit state."""

    _family = Family("ademamix", lambda _: Ademamix(), ("betas", "alpha"))


class LAMB8bit(Optimizer8bit, arguments.LAMB):
    """LAMB with 8-bit state."""

    _family = Family("lamb", lambda _: Lamb(), ("betas", "trust_clip"))


class LARS8bit(Optimizer8bit, arguments.LARS):
    """LARS with 8-bit momentum."""

    _family = Family(
        "lars", lambda group: Lars(bool(group["momentum"])), ("dampening", "trust_coefficient")
    )


BY_RULE_NAME: dict[str, type[Optimizer8bit]] = {
    family_of(cls).name: cls for name, cls in globals().items() if name in __all__
}
for _cls in BY_RULE_NAME.values():
    signatures.publish(_cls)
