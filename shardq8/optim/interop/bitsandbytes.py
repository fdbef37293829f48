"""bitsandbytes' optimizers and param groups, in our terms. This never imports the library."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shardq8.errors import CheckpointError

NESTED = "__bnb_optimizer_quant_state__"
_RULE_NAMES = {"momentum": "sgd"}
_OVERRIDES_WE_KNOW = {"optim_bits"}


def wrote(state_dict: Mapping[str, Any]) -> bool:
    if entries := [entry for entry in state_dict["state"].values() if entry]:
        return any(NESTED in entry or "state1" in entry for entry in entries)
    # Its groups all have betas and eps, and none of torch's flags.
    keys = {key for group in state_dict["param_groups"] for key in group}
    return {"betas", "eps"} <= keys and not {"amsgrad", "maximize"} & keys


def translate(group: Mapping[str, Any], rule_name: str) -> dict[str, Any]:
    """Renames a group's settings, which bitsandbytes stores as `betas` and `eps` for every rule."""
    betas, eps = tuple(group.get("betas", ())), group.get("eps")
    if len(betas) != (3 if rule_name == "ademamix" else 2):
        raise _another_rule(betas, eps)
    # What it accepts and ignores, such as RMSprop's momentum, stays without effect.
    if rule_name in ("sgd", "lars"):
        fits, ours = eps == 0 and betas[1] == 0, {"momentum": betas[0], "dampening": 0.0}
    elif rule_name == "rmsprop":
        fits, ours = (
            eps != 0 and betas[0] != 0,
            {"alpha": betas[0], "eps": eps, "momentum": 0, "centered": False},
        )
    elif rule_name == "adagrad":
        fits, ours = betas == (0, 0), {"eps": eps, "lr_decay": 0}
    elif rule_name == "lion":
        fits, ours = eps == 0 and betas[1] != 0, {"betas": betas}
    else:
        fits, ours = True, {"betas": betas, "eps": eps}
    if not fits:
        raise _another_rule(betas, eps)

    if rule_name in ("adam", "adamw"):
        ours["decoupled_weight_decay"] = True  # its Adam decays weights as AdamW does
    if rule_name == "ademamix":
        ours |= {name: group.get(name) for name in ("alpha", "t_alpha", "t_beta3")}
    if rule_name in ("lamb", "lars"):
        ours["trust_clip"] = True
        warnings.warn(
            f"bitsandbytes' {rule_name.upper()} caps the update's norm only where state is 32-bit. "
            "shardq8 does so for every parameter (trust_clip=True), so updates may differ in size.",
            stacklevel=1,
        )
    theirs = ("betas", "eps", "alpha", "t_alpha", "t_beta3")
    return {key: value for key, value in group.items() if key not in theirs} | ours


def _another_rule(betas: object, eps: object) -> CheckpointError:
    return CheckpointError(
        f"bitsandbytes' betas={betas} and eps={eps} belong to another rule, or to an SGD with "
        "dampening, which it ignores."
    )


def rule_name(cls: type, optimizer: Any) -> str | None:
    """Returns our name for the optimizer's rule, or None if `cls` is not bitsandbytes' own."""
    if not cls.__module__.startswith("bitsandbytes.optim.") or not hasattr(optimizer, "args"):
        return None
    name = optimizer.optimizer_name
    return "adamw" if "AdamW" in cls.__name__ else _RULE_NAMES.get(name, name)


def live_groups(optimizer: Any, name: str) -> list[dict[str, Any]]:
    """Translates the defaults and each param group, with the settings kept outside the groups."""
    groups = [optimizer.defaults, *optimizer.param_groups]
    if optimizer.args.skip_zeros:
        raise ValueError("shardq8 has no counterpart of bitsandbytes' skip_zeros=True.")
    if name in ("sgd", "lars", "rmsprop") and any("max_momentum" in group for group in groups):
        raise ValueError(
            "A scheduler cycles this optimizer's betas, which ours calls momentum. "
            "Convert the optimizer before making the scheduler."
        )
    outside: dict[str, Any] = {"min_8bit_size": optimizer.args.min_8bit_size}
    if name in ("lamb", "lars"):
        if not optimizer.args.max_unorm > 0:
            raise ValueError("With max_unorm=0 there is no trust ratio. Use AdamW or SGD.")
        outside["trust_coefficient"] = optimizer.args.max_unorm
    return [outside | translate(group, name) for group in groups]


def fp32_params(optimizer: Any) -> set[Tensor]:
    """Returns the parameters to which bitsandbytes' GlobalOptimManager gives 32-bit state."""
    manager = optimizer.mng
    by_module = {id(getattr(m, name)): own for m, name, own in manager.module_weight_config_triple}
    chosen = set()
    for number, group in enumerate(optimizer.param_groups):
        for index, param in enumerate(group["params"]):
            override = (
                manager.index2config.get((number, index), {})
                | manager.pid2config.get(id(param), {})
                | by_module.get(id(param), {})
            )
            if unknown := override.keys() - _OVERRIDES_WE_KNOW:
                raise ValueError(
                    f"bitsandbytes' GlobalOptimManager overrides {min(unknown)!r} for a parameter. "
                    "Set that in a param group."
                )
            if override.get("optim_bits") == 32:
                chosen.add(param)
    return chosen
