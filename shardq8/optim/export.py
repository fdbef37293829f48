"""Gives our state back in torch.optim's form."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardq8.codecs import FP32
from shardq8.errors import CheckpointError
from shardq8.optim.classes import BY_RULE_NAME
from shardq8.optim.optimizer import family_of
from shardq8.optim.options import OPTION_NAMES
from shardq8.optim.placement import dtensor
from shardq8.optim.state import schema
from shardq8.rules import Rule
from shardq8.rules.base import Floats


def export_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Turns the state dict of one of our optimizers into fp32 state that torch.optim loads."""
    header = state_dict.get(schema.HEADER) if isinstance(state_dict, Mapping) else None
    if not isinstance(header, Mapping):
        raise CheckpointError(
            "This is not the state dict of a shardq8 optimizer, or it has lost its header, as in "
            "torch's get_state_dict. Pass optimizer.state_dict()."
        )
    schema.check_version(header.get("format"))
    if header.get("rule") not in BY_RULE_NAME:
        raise CheckpointError(f"The rule {header.get('rule')!r} is unknown: upgrade shardq8.")
    family = family_of(BY_RULE_NAME[header["rule"]])

    state, groups = {}, []
    for group in state_dict["param_groups"]:
        groups.append({k: v for k, v in group.items() if k not in OPTION_NAMES})
        for key in group["params"]:
            entry, rule = state_dict["state"].get(key), family.rule(group)
            # State that has only seen skipped steps is better made afresh.
            if entry and rule.slots and schema.read_step(entry.get("step")):
                state[key] = _export_entry(entry, rule, rule.hyperparameters(group))
    return {"state": state, "param_groups": groups}


def _export_entry(entry: Mapping[str, Any], rule: Rule, hyper: Floats) -> dict[str, Tensor]:
    shape, count = tuple(entry["shape"]), math.prod(entry["shape"])
    # Of a DTensor's fields, the first has one value per weight, and is placed like the parameter.
    placed = next(filter(dtensor.is_dtensor, entry.values()), None)
    saved = schema.read_entry(entry, rule, shape, count, placed)
    held = count if placed is None else dtensor.local(placed).numel()
    flat = saved.restore(FP32, 0, held, torch.device("cpu"))
    step = flat.pop("step").float()
    values = (
        each.view(shape) if placed is None else dtensor.shaped_like(placed, each)
        for each in rule.to_torch(list(flat.values()))
    )
    scalars = {name: torch.tensor(x) for name, x in rule.torch_scalars(hyper, saved.step).items()}
    moments = dict(zip(rule.torch_names, values, strict=True))
    return {"step": step, **moments, **scalars, **entry.get(schema.OTHERS, {})}
