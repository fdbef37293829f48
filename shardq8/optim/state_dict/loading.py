"""Loads an optimizer's state dict, in such a way that a refusal changes nothing."""

import collections
import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shardq8._compat import torch_private
from shardq8._log import log
from shardq8.codecs import CODECS, CORRECTION
from shardq8.errors import CheckpointError
from shardq8.optim import noise
from shardq8.optim.interop import bitsandbytes, foreign
from shardq8.optim.options import OPTION_NAMES
from shardq8.optim.placement import dtensor
from shardq8.optim.shard import Shard
from shardq8.optim.shard_set import shard_set_of
from shardq8.optim.state import casts, live_state, resharding, schema
from shardq8.optim.state.saved import Deferred, Saved, fields_in
from shardq8.optim.state_dict import matching
from shardq8.rules.adagrad import Adagrad

# These say how and where to compute, so the running program's choice outranks the checkpoint's.
_LOCAL_KEYS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def load(optimizer: Optimizer, state_dict: Mapping[str, Any], hooks: bool = True) -> None:
    loading = StateLoad(optimizer, state_dict, hooks)
    loading.read()
    loading.commit()
    if hooks:
        loading.run_post_hooks()


class StateLoad:
    """Takes one optimizer through a load, whose steps are these methods in order."""

    def __init__(
        self, optimizer: Optimizer, state_dict: Mapping[str, Any], hooks: bool = True
    ) -> None:
        """Checks the state dict and finds each parameter's entry, but reads no tensor."""
        for hook in torch_private.hooks(optimizer, "load_state_dict_pre") if hooks else ():
            if isinstance(state_dict, Mapping):  # anything else is refused below
                state_dict = dict(state_dict)
                state_dict = hook(optimizer, state_dict) or state_dict
        _check_outline(state_dict)
        _check_header(optimizer, header := state_dict.get(schema.HEADER))
        self._optimizer, shard_set = optimizer, shard_set_of(optimizer)
        self._skipped_steps = schema.read_step((header or {}).get("skipped_steps", 0))
        self._from_bitsandbytes = header is None and bitsandbytes.wrote(state_dict)
        self._groups = groups = _merged_groups(optimizer, state_dict, self._from_bitsandbytes)
        model = getattr(shard_set.engine, "module", None)
        if model is not None and header is None:
            members = [group["params"] for group in groups]
            state_dict = matching.in_optimizer_order(state_dict, members, list(model.parameters()))
        shards = {shard.param: shard for shard in shard_set.shards_for(groups)}
        entries, self._warnings = _pair_up(optimizer, state_dict, groups)
        self._entries = [(shards[param], entry) for param, entry in entries.items()]
        self._warnings += _what_is_missing(groups, state_dict["param_groups"])
        left_blank = _left_blank(optimizer, list(entries.values()))
        self._from_torch = left_blank and _has_loaded_settings(
            optimizer, state_dict["param_groups"]
        )
        if left_blank and not self._from_torch:
            self._warnings.append(
                "shardq8 loaded the blank state that get_state_dict had just made."
            )
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        self._recoded: collections.Counter[tuple[str, str]] = collections.Counter()

    def needs(self) -> Iterator[tuple[Deferred, slice]]:
        """Yields the elements that `read` will ask of each tensor that is still on disk."""
        for shard, entry in self._entries:
            ranges = {}
            with contextlib.suppress(CheckpointError):  # `read` refuses it, and names the parameter
                ranges = _own_ranges(shard, entry)
            for name, values in entry.items():
                if isinstance(values, Deferred):
                    yield values, ranges.get(name, slice(0, values.numel()))

    def read(self) -> None:
        """Builds this rank's shard of each parameter's state, beside the live one."""
        for shard, entry in self._entries:
            shard.placement.check(param := shard.param, shard.label)
            try:
                if casts.went_through_torch(entry):
                    schema.check_shape(entry.get("shape"), tuple(param.shape))
                    preferred = self._groups[shard.group]["codec"]
                    entry = casts.as_before_torch(entry, shard.rule, preferred, param.numel())
                if self._from_torch and shard.rule.slots:
                    entry = {**entry, "step": 1}  # torch's SGD and Muon save no step count
                saved = _read(entry, shard, self._from_bitsandbytes)
            except CheckpointError as error:
                raise CheckpointError(f"The state of {shard.label} does not fit: {error}") from None
            others = copy.deepcopy(_others(entry, shard, self._from_bitsandbytes))
            if saved.step == 0 and isinstance(shard.rule, Adagrad) and not schema.is_ours(entry):
                continue  # torch's Adagrad starts with state, which our first step sets up itself
            self._state[param] = live_state.restored(shard, saved, others)
            before = saved.recoded_from(shard.codec)
            if isinstance(spread := shard.placement.owners, dtensor.Spread):
                # One line for the job, from rank 0, whose own shard may have been spared.
                anywhere = any(flag for (flag,) in spread.gather([before is not None]))
                before = (before or "other shards") if anywhere and dist.get_rank() == 0 else None
            if before:
                self._recoded[before, shard.codec.name] += 1

    def commit(self, quiet: bool = False) -> None:
        # In place, since wrappers and schedulers hold these containers and a tensor lr.
        for live, group in zip(self._optimizer.param_groups, self._groups, strict=True):
            if isinstance(live["lr"], Tensor):
                group["lr"] = live["lr"].fill_(group["lr"])
            live.clear()
            live.update(group)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)
        for param, state in self._state.items():
            noise.note(param, state)
        shard_set_of(self._optimizer).restart()
        shard_set_of(self._optimizer).skipped.reset(self._skipped_steps)
        if self._recoded and not quiet:
            counts = (f"from {old} to {new} for {n}" for (old, new), n in self._recoded.items())
            log.warning("shardq8 re-encoded the saved state %s parameters.", ", ".join(counts))
        for warning in () if quiet else self._warnings:
            log.warning(warning)

    def run_post_hooks(self) -> None:
        for hook in torch_private.hooks(self._optimizer, "load_state_dict_post"):
            hook(self._optimizer)


def _own_ranges(shard: Shard, entry: Mapping[str, Any]) -> dict[str, slice]:
    """Returns the elements that this rank takes of each field, unless it reads that one whole."""
    name, _, cuts = str(entry.get("codec")).partition(" ")
    codec, param, is_rows = CODECS.get(name), shard.param, dtensor.is_stage_3(shard.param)
    if codec is None or (not is_rows and (cuts or dtensor.is_dtensor(param))):
        return {}
    fields, start, stop = (
        fields_in(entry, codec, shard.rule),
        shard.placement.start,
        shard.placement.stop,
    )
    if not is_rows:
        ranges = {field.name: field.entries(start - start % codec.block, stop) for field in fields}
        return ranges | {CORRECTION.name: slice(start, stop if shard.corrected else start)}
    grid, _ = resharding.parse_cuts(cuts, tuple(param.shape), codec, fields)
    ranges, first_block = {}, grid.first_block(dtensor.box(param))
    for field in fields:
        first = shard.placement.origin(param) if field.covers == 1 else first_block
        if first is not None and first + field.length(stop) <= field.length(param.numel()):
            ranges[field.name] = slice(first, first + field.length(stop))
    return ranges


def _what_is_missing(
    groups: list[dict[str, Any]], saved_groups: Sequence[Mapping[str, Any]]
) -> Iterator[str]:
    """Yields a warning about what the user may have meant to load, and will not get."""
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
    """Says whether these are the blank entries that torch's `get_state_dict` asked us for."""
    given = list(map(id, shard_set_of(optimizer).blank_names.values()))
    return bool(entries) and all(
        id(entry.get("codec")) in given and not schema.read_step(entry.get("step"))
        for entry in entries
    )


def _has_loaded_settings(optimizer: Optimizer, saved_groups: Sequence[Mapping[str, Any]]) -> bool:
    """Says whether torch.distributed.checkpoint has read them, which makes each number anew."""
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
    return foreign.read_entry(entry, shard, from_bitsandbytes)


def _others(entry: Mapping[str, Any], shard: Shard, from_bitsandbytes: bool) -> dict[str, Any]:
    """Returns what other code kept in the state, with tensors on the parameter's device."""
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
    """Returns each parameter's entry, and a warning if some parameters were renamed."""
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
