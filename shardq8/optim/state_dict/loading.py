"""Loads a state dict in two moves, so that a refusal changes nothing."""

import collections
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shardq8._compat import torch_private
from shardq8._log import log
from shardq8.errors import CheckpointError
from shardq8.optim import noise
from shardq8.optim.family import OPTION_NAMES
from shardq8.optim.interop import bitsandbytes, foreign
from shardq8.optim.placement import dtensor
from shardq8.optim.shard import Shard
from shardq8.optim.shard_set import shard_set_of
from shardq8.optim.state import casts, live_state, resharding, schema
from shardq8.optim.state.saved import Saved
from shardq8.optim.state_dict import matching, numbering
from shardq8.rules.adagrad import Adagrad

# These say how and where to compute, so the running program's choice outranks the checkpoint's.
_LOCAL_KEYS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


@dataclass
class Staged:
    optimizer: Optimizer
    groups: list[dict[str, Any]]
    state: dict[Tensor, dict[str, Tensor]]
    recoded: collections.Counter[tuple[str, str]]
    skipped_steps: int
    warnings: list[str]

    def commit(self, quiet: bool = False) -> None:
        # In place, since wrappers and schedulers hold these containers and a tensor lr.
        for live, group in zip(self.optimizer.param_groups, self.groups, strict=True):
            if isinstance(live["lr"], Tensor):
                group["lr"] = live["lr"].fill_(group["lr"])
            live.clear()
            live.update(group)
        self.optimizer.state.clear()
        self.optimizer.state.update(self.state)
        for param, state in self.state.items():
            noise.note(param, state)
        shard_set_of(self.optimizer).restart()
        shard_set_of(self.optimizer).skipped.reset(self.skipped_steps)
        if self.recoded and not quiet:
            counts = (f"from {old} to {new} for {n}" for (old, new), n in self.recoded.items())
            log.warning("shardq8 re-encoded the saved state %s parameters.", ", ".join(counts))
        for warning in () if quiet else self.warnings:
            log.warning(warning)

    def announce(self) -> None:
        for hook in torch_private.hooks(self.optimizer, "load_state_dict_post"):
            hook(self.optimizer)


def stage_with_hooks(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> Staged:
    _check_outline(state_dict)
    state_dict = dict(state_dict)
    for hook in torch_private.hooks(optimizer, "load_state_dict_pre"):
        state_dict = hook(optimizer, state_dict) or state_dict
    return stage(optimizer, state_dict)


def stage(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> Staged:
    """Checks the state dict, and builds this process's part of it."""
    _check_outline(state_dict)
    _check_header(optimizer, state_dict.get(schema.HEADER))
    skipped_steps = schema.read_step((state_dict.get(schema.HEADER) or {}).get("skipped_steps", 0))
    from_bitsandbytes = schema.HEADER not in state_dict and bitsandbytes.wrote(state_dict)
    groups = _merged_groups(optimizer, state_dict, from_bitsandbytes)
    model = getattr(shard_set_of(optimizer).engine, "module", None)
    if model is not None and schema.HEADER not in state_dict:
        members = [group["params"] for group in groups]
        state_dict = numbering.in_optimizer_order(state_dict, members, list(model.parameters()))
    shards = {shard.param: shard for shard in shard_set_of(optimizer).shards_for(groups)}
    entries, warnings = _pair_up(optimizer, state_dict, groups)
    warnings += _what_is_missing(groups, state_dict["param_groups"])
    left_blank = _left_blank(optimizer, list(entries.values()))
    from_torch = left_blank and _has_loaded_settings(optimizer, state_dict["param_groups"])
    if left_blank and not from_torch:
        warnings.append("shardq8 loaded the blank state that get_state_dict had just made.")
    staged = Staged(optimizer, groups, {}, collections.Counter(), skipped_steps, warnings)
    for param, entry in entries.items():
        shard = shards[param]
        shard.placement.check(param, shard.label)
        try:
            if casts.went_through_torch(entry):
                schema.check_shape(entry.get("shape"), tuple(param.shape))
                preferred = groups[shard.group]["codec"]
                entry = casts.as_before_torch(entry, shard.rule, preferred, param.numel())
            if from_torch and shard.rule.slots:
                entry = {**entry, "step": 1}  # torch's SGD and Muon save no step count
            saved = _read(entry, shard, from_bitsandbytes)
        except CheckpointError as error:
            raise CheckpointError(f"The state of {shard.label} does not fit: {error}") from None
        others = copy.deepcopy(_others(entry, shard, from_bitsandbytes))
        if saved.step == 0 and isinstance(shard.rule, Adagrad) and not schema.is_ours(entry):
            continue  # torch's Adagrad starts with state, which our first step sets up itself
        staged.state[param] = live_state.restored(shard, saved, others)
        source = saved.recoded_from(shard.codec)
        if isinstance(spread := shard.placement.owners, dtensor.Spread):
            # One line for the job, from rank 0, whose own shard may have been spared.
            anywhere = any(flag for (flag,) in spread.gather([source is not None]))
            source = (source or "other shards") if anywhere and dist.get_rank() == 0 else None
        if source:
            staged.recoded[source, shard.codec.name] += 1
    return staged


def _what_is_missing(
    groups: list[dict[str, Any]], saved_groups: Sequence[Mapping[str, Any]]
) -> Iterator[str]:
    """What the user may have meant to load, and will not get."""
    # By the groups, since torch.distributed.checkpoint reads only the tensors that we have.
    if any(
        saved.get("master_weights") is True
        and not live["master_weights"]
        and any(param.element_size() == 2 for param in live["params"])
        for live, saved in zip(groups, saved_groups, strict=True)
    ):
        yield (
            "shardq8 dropped the checkpoint's master weights, and goes on from the 16-bit ones. "
            "To keep them, pass master_weights=True."
        )


def _left_blank(optimizer: Optimizer, entries: Sequence[Mapping[str, Any]]) -> bool:
    """Whether these are the entries that `get_state_dict` made, and none of ours replaced them."""
    given = list(map(id, shard_set_of(optimizer).blank_names.values()))
    return bool(entries) and all(
        id(entry.get("codec")) in given and not schema.read_step(entry.get("step"))
        for entry in entries
    )


def _has_loaded_settings(optimizer: Optimizer, saved_groups: Sequence[Mapping[str, Any]]) -> bool:
    """torch.distributed.checkpoint puts a new object in the place of each number that it finds."""
    return any(
        type(value) is float and saved.get(key, value) is not value
        for live, saved in zip(optimizer.param_groups, saved_groups, strict=True)
        for key, value in live.items()
    )


def _read(entry: Mapping[str, Any], shard: Shard, from_bitsandbytes: bool) -> Saved:
    param, rule = shard.param, shard.rule
    sharded = param if dtensor.is_dtensor(param) else None
    if schema.is_ours(entry):
        return schema.read_entry(entry, rule, tuple(param.shape), param.numel(), sharded)
    if sharded is not None:
        left_out = {"name", *foreign.SCALARS, *_others(entry, shard, from_bitsandbytes)}
        moments = {key: value for key, value in entry.items() if key not in left_out}
        entry = resharding.foreign_part(moments, sharded)
    shape = tuple(shard.placement.local(param).shape)
    return foreign.read_entry(entry, rule, shape, from_bitsandbytes)


def _others(entry: Mapping[str, Any], shard: Shard, from_bitsandbytes: bool) -> dict[str, Any]:
    """What other code kept in the state. As in torch, its tensors go to the parameter's device."""
    if schema.is_ours(entry):
        others = entry.get(schema.OTHERS, {})
    else:
        others = {} if from_bitsandbytes else foreign.others(entry, shard.rule)
    return {k: v.to(shard.param.device) if isinstance(v, Tensor) else v for k, v in others.items()}


def _check_outline(state_dict: Any) -> None:
    if not (
        isinstance(state_dict, Mapping)
        and isinstance(state_dict.get("state"), Mapping)
        and all(isinstance(entry, Mapping) for entry in state_dict["state"].values())
        and isinstance(state_dict.get("param_groups"), list | tuple)
        and all(isinstance(g, Mapping) and "params" in g for g in state_dict["param_groups"])
    ):
        raise CheckpointError("An optimizer's state dict needs 'state' and 'param_groups'.")


def _check_header(optimizer: Optimizer, header: Any) -> None:
    if header is None:
        return
    try:
        schema.check_version(header.get("format") if isinstance(header, Mapping) else header)
    except CheckpointError as error:
        raise CheckpointError(f"The optimizer's state cannot be read: {error}") from None
    if header.get("rule") != (name := shard_set_of(optimizer).family.name):
        raise CheckpointError(
            f"The state was saved by the rule {header.get('rule')!r}, "
            f"and this optimizer's rule is {name!r}."
        )


def _merged_groups(
    optimizer: Optimizer, state_dict: Mapping[str, Any], from_bitsandbytes: bool
) -> list[dict[str, Any]]:
    saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
    live_sizes = [len(group["params"]) for group in optimizer.param_groups]
    if saved_sizes != live_sizes:
        what = (
            "has a different number of parameter groups"
            if len(saved_sizes) != len(live_sizes)
            else "contains a parameter group that doesn't match the size of optimizer's group"
        )
        raise CheckpointError(f"The loaded state dict {what}: {saved_sizes}, not {live_sizes}.")

    family = shard_set_of(optimizer).family
    local_keys = (*_LOCAL_KEYS, *OPTION_NAMES)
    groups = []
    for live, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        restored = copy.deepcopy({k: v for k, v in saved.items() if k not in local_keys})
        if from_bitsandbytes:
            restored = bitsandbytes.translate(restored, family.name)
        elif schema.HEADER not in state_dict:
            restored = family.import_group(restored, optimizer.defaults)
        kept = {k: v for k, v in live.items() if k in optimizer.defaults or k in local_keys}
        group = optimizer.defaults | kept | restored
        try:
            group["lr"] = float(group["lr"])
            family.rule(group).hyperparameters(group)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"The saved hyperparameters are not valid: {error}") from error
        groups.append(group)
    return groups


def _pair_up(
    optimizer: Optimizer, state_dict: Mapping[str, Any], groups: list[dict[str, Any]]
) -> tuple[dict[Tensor, Mapping[str, Any]], list[str]]:
    """Each parameter's entry, and a warning if some were renamed."""
    names = shard_set_of(optimizer).names()
    params = [(param, number) for number, group in enumerate(groups) for param in group["params"]]
    places = [matching.Place(names.get(p), tuple(p.shape), number) for p, number in params]
    given = [name for group in groups for name in group.get("param_names", ())]
    entries, renamed = matching.match(state_dict, places, given)
    # As torch does. Where we know better names, the saved ones may be in another order.
    for group, saved in zip(groups, state_dict["param_groups"], strict=True):
        if "param_names" in saved:
            known = [names.get(param) for param in group["params"]]
            group.setdefault("param_names", known if all(known) else saved["param_names"])
    warnings = [
        f"shardq8 matched the state of {len(renamed)} parameters by position, since their names "
        f"have changed. For example, {new!r} got the state of {old!r}."
        for old, new in renamed[:1]
    ]
    return {params[at][0]: entry for at, entry in entries.items()}, warnings
