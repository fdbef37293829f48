"""Writes an optimizer's state dict, which docs/format.md specifies."""

from typing import Any

from torch.optim import Optimizer

from shardq8 import _torch_private
from shardq8.optim.core import core_of
from shardq8.state import param_state, schema


def write_with_hooks(optimizer: Optimizer, as_shares: bool) -> dict[str, Any]:
    """With `as_shares`, each flat tensor is a Share: this rank's part of the whole one."""
    core_of(optimizer).require_finished_step()
    for hook in _torch_private.hooks(optimizer, "state_dict_pre"):
        hook(optimizer)
    state_dict = write(optimizer, as_shares)
    for hook in _torch_private.hooks(optimizer, "state_dict_post"):
        state_dict = hook(optimizer, state_dict) or state_dict
    return state_dict


def write(optimizer: Optimizer, as_shares: bool) -> dict[str, Any]:
    core = core_of(optimizer)
    specs = core.specs_for(core.groups())
    state = {
        spec.position: schema.write_entry(spec, held, as_shares, core.is_blank)
        for spec in specs
        if not param_state.is_unstarted(spec.rule, held := optimizer.state.get(spec.param, {}))
    }
    positions = {spec.param: spec.position for spec in specs}
    groups = [
        {**group, "params": [positions[param] for param in group["params"]]}
        for group in optimizer.param_groups
    ]
    header = {"format": schema.FORMAT_VERSION, "rule": core.family.name}
    if skipped := int(core.skipped):
        header["skipped_steps"] = skipped
    return {"state": state, "param_groups": groups, schema.HEADER: header}
