"""`shard`, and its two halves, which the Lightning strategies call one at a time."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardq8 import _torch_private
from shardq8._plain import plain_settings
from shardq8.comm import group as collectives
from shardq8.comm import hybrid, side_group
from shardq8.distributed import agreement, attaching, buckets
from shardq8.distributed.across import HybridAllReduce
from shardq8.distributed.backward_step import BackwardStepper
from shardq8.distributed.bucket_views import BucketViewGuard
from shardq8.distributed.gradient_layout import GradientLayout
from shardq8.distributed.layout import LaneLayout
from shardq8.distributed.settings import Settings
from shardq8.distributed.wrappers import LocalModel, Stage1Model, Stage2Model
from shardq8.optim.base import Optimizer8bit
from shardq8.optim.convert import Selector, as_selectors, checked_options
from shardq8.optim.core import core_of
from shardq8.placement import dtensor

_layouts: weakref.WeakKeyDictionary[nn.Module, LaneLayout] = weakref.WeakKeyDictionary()
"""By wrapper. An attribute would stop users from copying or pickling a stage 1 model."""


def shard(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    stage: int = 1,
    process_group: dist.ProcessGroup | None = None,
    *,
    codec: str | None = None,
    fp32_state: Selector | Iterable[Selector] = (),
    min_8bit_size: int | None = None,
    backend: str | None = None,
    stochastic_rounding: bool | None = None,
    master_weights: bool | None = None,
    skip_nonfinite: bool | None = None,
    offload: bool | None = None,
    step_in_backward: bool = False,
    clip_value: float | None = None,
    compress: bool = False,
    shard_size: int | None = None,
    **ddp_options: Any,
) -> tuple[Any, Any]:
    """Makes a model data-parallel, and shards its optimizer's state. Call it on every rank.

    Args:
        model: A module on this rank's device, not wrapped in DistributedDataParallel.
        optimizer: One optimizer or a list of them. Each is converted in place, or left as it is
            with a warning if shardq8 has no counterpart of it.
        stage: 1 shards the state, and 2 the gradients too.
        process_group: The ranks that train together. By default, all of them.
        codec: With the six arguments after `fp32_state`, overrides that option of the optimizers.
        fp32_state: Module types and name patterns whose parameters keep fp32 state.
        step_in_backward: At stage 2, steps each bucket during backward, and frees its gradients.
        clip_value: With `step_in_backward`, limits each element of the gradients to this size.
        compress: At stage 2, sends gradients and updates in 8 bits.
        shard_size: Shards within groups of so many consecutive ranks. By default, over all.
        ddp_options: Passed to DistributedDataParallel.

    Returns:
        The wrapped model, which has `.module` and `no_sync()`, and `optimizer`.
    """
    collectives.require_initialized_if_launched()
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    given = codec, min_8bit_size, backend, stochastic_rounding, master_weights, skip_nonfinite
    options = checked_options((*given, offload))
    settings = Settings(stage, step_in_backward, clip_value, compress, shard_size)
    group = collectives.Group(process_group, home=collectives.device_of(model))
    wrapper = wrap(model, settings, group, plain_settings(ddp_options, ddp_options))
    try:
        attach(wrapper, optimizers, options, as_selectors(fp32_state))
    except Exception:
        release(wrapper)
        raise
    side_group.connect_or_warn(group)
    return wrapper, optimizer


def wrap(
    module: nn.Module, settings: Settings, group: collectives.Group, options: Mapping[str, Any]
) -> nn.Module:
    with group.together():
        settings.check_ddp_options(options)
        _check_module(module)
        inputs_to = _input_device(module, options.get("device_ids"))
    agreement.require_same(agreement.model_facts(module, {**asdict(settings), **options}), group)
    groups = hybrid.split(group, settings.shard_size)
    for earlier in [wrapper for wrapper, its in _layouts.items() if its.module is module]:
        release(earlier)

    megabytes = options.get("bucket_cap_mb")
    bucket_bytes = int(megabytes * 2**20) if megabytes else buckets.default_bytes(module, group)
    wrapper: nn.Module
    if settings.stage == 2:
        layout: LaneLayout = GradientLayout(module, groups, bucket_bytes, settings)
        assert isinstance(layout, GradientLayout)
        each_pass = options.get("forward_sync_buffers") is not False
        wrapper = Stage2Model(layout, inputs_to, agreement.shares_buffers(options), each_pass)
    elif group.size == 1:
        layout, wrapper = LaneLayout(module, groups, bucket_bytes), LocalModel(module, inputs_to)
    else:
        layout = LaneLayout(module, groups, bucket_bytes)
        # Without the bucket views DDP would hold every gradient twice.
        options = {"gradient_as_bucket_view": True, **options, "process_group": group.handle}
        is_hybrid = 1 < groups.shards.size < group.size
        wrapper = Stage1Model(
            module, HybridAllReduce(groups).hook if is_hybrid else None, **options
        )
        if options["gradient_as_bucket_view"]:
            layout.view_guard = BucketViewGuard(module.parameters())
    _layouts[wrapper] = layout
    return wrapper


def stepper_of(wrapper: nn.Module | None) -> BackwardStepper | None:
    layout = None if wrapper is None else _layouts.get(wrapper)
    return layout.stepper if isinstance(layout, GradientLayout) else None


def _check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"shardq8 shards a torch.nn.Module, not a {type(module).__name__}.")
    if isinstance(_torch_private.uncompiled(module), DistributedDataParallel | LocalModel):
        raise TypeError(
            "This model is already data-parallel. Pass the plain module, with all of its "
            "optimizers in a list."
        )
    if any(map(dtensor.is_dtensor, module.parameters())):
        raise TypeError(
            "This model is sharded already, as by FSDP2. Use a shardq8 optimizer by itself, "
            "without shardq8.shard or ShardQ8Strategy."
        )
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise ValueError("This model has lazy modules. Run one forward pass before sharding it.")


def _input_device(module: nn.Module, device_ids: Any) -> torch.device | None:
    """As under DDP, inputs are moved only if `device_ids` is given."""
    home = collectives.device_of(module)
    if not device_ids or home is None:
        return None
    named = [torch.device(each) if isinstance(each, str) else each for each in device_ids]
    if named not in ([home], [home.index], [torch.device(home.type)]):
        raise ValueError(
            f"device_ids={device_ids!r} must name the one device that holds the model, which is "
            f"{home}. Move the model first, or leave device_ids out."
        )
    return home


def attach(
    wrapper: nn.Module,
    optimizers: Sequence[Optimizer],
    options: Mapping[str, Any],
    fp32_state: Sequence[Selector],
    guard_embeddings: bool = False,
) -> None:
    attaching.attach(_layouts[wrapper], optimizers, options, fp32_state, guard_embeddings)


def awaits(wrapper: nn.Module | None, optimizer: Optimizer) -> bool:
    """Whether this is a model of ours, to which the optimizer has yet to be attached."""
    layout = None if wrapper is None else _layouts.get(wrapper)
    return layout is not None and not attaching.is_attached(layout, optimizer)


def release(wrapper: nn.Module) -> None:
    """Takes our hooks off the module. Its optimizers keep their state, and can still be saved."""
    if (layout := _layouts.pop(wrapper, None)) is not None:
        layout.stop()
        if isinstance(wrapper, Stage1Model):
            _torch_private.remove_ddp_hooks(wrapper)


def wrapper_of(optimizer: Optimizer) -> nn.Module:
    """The wrapped model that holds the optimizer's first parameter."""
    first = next(param for group in optimizer.param_groups for param in group["params"])
    for wrapper in _layouts:
        if any(param is first for param in wrapper.parameters()):
            return wrapper
    raise ValueError("Set up the model before its optimizer.")


def group_of(*holders: object) -> collectives.Group | None:
    """The ranks over which the first of these models or optimizers is spread, if any is."""
    for holder in holders:
        holder = _torch_private.uncompiled(holder) if isinstance(holder, nn.Module) else holder
        if isinstance(holder, Optimizer):
            holder = next(iter(attaching.sharded_in(holder)), holder)
        if isinstance(holder, Optimizer8bit) and isinstance(
            its := core_of(holder).layout, LaneLayout
        ):
            return its.group
        if isinstance(holder, DistributedDataParallel):
            return collectives.Group(holder.process_group, home=collectives.device_of(holder))
        if isinstance(holder, nn.Module) and holder in _layouts:
            return _layouts[holder].group
    return None
