"""Fits optimizers to sharded parameters, including those that shardq8 does not convert.

Such an optimizer runs its own code, since a sharded tensor acts as the whole one. Its state is
sharded where it has a parameter's shape. What is not element-wise gathers one tensor at a time.
"""

import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8._compat import fsdp_private
from shardq8._text import printable
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.shard_set import shard_set_of
from shardq8.optim.state import live_state, param_state, schema
from shardq8.optim.wrapping import with_inner
from shardq8.parallel import functions
from shardq8.parallel.fsdp import wholes
from shardq8.parallel.fsdp.tensors import Replaced, Sharded, contents_of, owner_of, successor
from shardq8.parallel.sparse import sparse_parameters
from shardq8.parallel.unconverted import params_of

_SAME_ON_DENSE_GRADIENTS = (torch.optim.SGD, torch.optim.Adagrad)


def use_sharded_parameters(optimizer: Optimizer) -> None:
    """Swaps an optimizer's parameters for the sharded ones, and cuts any state to match."""
    moved: dict[Tensor, Tensor] = {}
    for group in optimizer.param_groups:
        for index, param in enumerate(group["params"]):
            if isinstance(param, Replaced):
                moved[param] = group["params"][index] = successor(param)
    held_states = getattr(optimizer, "state", {})
    states = {moved[p]: held_states.pop(p) for p in moved if p in held_states}
    if not isinstance(optimizer, Optimizer8bit):
        held_states.update(states)  # its conversion, or `shard_state`, cuts it
        return
    shard_set = shard_set_of(optimizer)
    shard_set.fp32_params = {moved.get(param, param) for param in shard_set.fp32_params}
    for shard in shard_set.plan().shards if states else ():
        held, param = states.get(shard.param, {}), shard.param
        if codec := held and param_state.codec_of(shard.rule, held):
            entry = param_state.stored_in(held) | {"codec": codec.name, "shape": param.shape}
            saved = schema.read_entry(entry, shard.rule, param.shape, param.numel(), param)
            others = param_state.others_in(shard.rule, held)
            optimizer.state[param] = live_state.restored(shard, saved, others)


def require_runnable(optimizer: Optimizer, model: nn.Module) -> None:
    """Refuses an unconverted optimizer that would not give DDP's result on sharded weights."""
    for each in with_inner(optimizer):
        if why := _obstacle(each, model):
            raise ValueError(
                f"Stage 3 cannot run this {printable(type(each).__name__)}, which {why}. Use "
                "stage=2, where it runs as under DDP."
            )


def _obstacle(optimizer: Optimizer, model: nn.Module) -> str | None:
    params = set(params_of(optimizer)).intersection(model.parameters())
    if isinstance(optimizer, Optimizer8bit) or not params:
        return None
    distributed = sys.modules.get("torch.distributed.optim")  # which is slow to import
    if distributed and isinstance(optimizer, distributed.ZeroRedundancyOptimizer):
        return "has one rank step each whole weight"
    if distributed and isinstance(optimizer, distributed.PostLocalSGDOptimizer):
        return "lets the ranks' weights differ"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "has differentiable=True"
    has_sparse = any(p in params and p.requires_grad for p in sparse_parameters(model))
    if has_sparse and type(optimizer) not in _SAME_ON_DENSE_GRADIENTS:
        return "expects sparse gradients, where stage 3 has dense ones"
    if not _storages(params).isdisjoint(_storages(_plain_tensors_in(optimizer))):
        return "writes to the weights through tensors of its own that share their whole memory"
    return None


def _plain_tensors_in(optimizer: Optimizer) -> list[Tensor]:
    tensors = functions.tensors_in(vars(optimizer))
    return [each for each in tensors if not isinstance(each, nn.Parameter | Sharded)]


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    """Identifies each tensor's memory, or for a weight the memory that it was copied from."""
    found = set()
    with fsdp_private.without_overrides():
        for tensor in tensors:
            if (weight := owner_of(tensor)) is not None:
                found |= {weight.copied_from.cdata} if weight.copied_from else set()
            elif fsdp_private.has_storage(tensor):
                found.add(fsdp_private.storage_address(tensor))
    return found


def shard_state(optimizer: Optimizer) -> None:
    """Leaves an unconverted optimizer this rank's rows of its state, now and after each load."""
    for param in params_of(optimizer):
        if isinstance(entry := optimizer.state.get(param), dict):
            entry.update(_with_rows(entry, param))
    optimizer.register_load_state_dict_pre_hook(_before_loading)


def _before_loading(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Cuts the saved tensors before torch moves them to the device, where they may not fit."""
    numbers = itertools.chain.from_iterable(group["params"] for group in saved["param_groups"])
    params = dict(zip(numbers, params_of(optimizer), strict=False))
    entries = {key: _with_rows(entry, params.get(key)) for key, entry in saved["state"].items()}
    return saved | {"state": entries}


def _with_rows(entry: Any, param: Tensor | None) -> Any:
    if not (isinstance(param, Sharded) and isinstance(entry, Mapping)):
        return entry
    split, shape, _ = contents_of(param)
    cut = dict(entry)
    for name, value in entry.items():
        is_dense = type(value := wholes.plain(value)) is Tensor and value.layout == torch.strided
        # A view may be of a flat buffer through which the optimizer updates it.
        if is_dense and value.shape == shape and not fsdp_private.is_view(value):
            rows = split.padded(split.own_rows(value), shape, split.device, copy=True)
            cut[name] = param.with_rows(rows)
    return cut
