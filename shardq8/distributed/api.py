"""`shard`, and its two halves, which the Lightning strategies call one at a time."""

import inspect
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardq8 import _torch_private
from shardq8._plain import plain, plain_settings
from shardq8.comm import group as collectives
from shardq8.comm import side_group
from shardq8.distributed import agreement, attaching, buckets
from shardq8.distributed.bucket_views import BucketViewGuard
from shardq8.distributed.gradient_layout import GradientLayout
from shardq8.distributed.layout import LaneLayout
from shardq8.distributed.wrappers import LocalModel, Stage1Model, Stage2Model
from shardq8.optim.base import Optimizer8bit
from shardq8.optim.convert import Selector, as_selectors, checked_options
from shardq8.optim.core import core_of
from shardq8.placement import dtensor

# Stage 2 always finds unused parameters, and has no use for the hints.
_STAGE_2_OPTIONS = {
    "broadcast_buffers",
    "bucket_cap_mb",
    "device_ids",
    "find_unused_parameters",
    "forward_sync_buffers",
    "gradient_as_bucket_view",
    "output_device",
    "static_graph",
}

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
    **ddp_options: Any,
) -> tuple[Any, Any]:
    """Makes a model data-parallel, and shards its optimizer's state. Call it on every rank.

    Args:
        model: A module on this rank's device, not wrapped in DistributedDataParallel.
        optimizer: One optimizer or a list of them. Each is converted in place, or left as it is
            with a warning if shardq8 has no counterpart of it.
        stage: 1 shards the state, and 2 the gradients too.
        process_group: The ranks that train together. By default, all of them.
        codec: With the five arguments after `fp32_state`, overrides that option of the optimizers.
        fp32_state: Module types and name patterns whose parameters keep fp32 state.
        ddp_options: Passed to DistributedDataParallel.

    Returns:
        The wrapped model, which has `.module` and `no_sync()`, and `optimizer`.
    """
    collectives.require_initialized_if_launched()
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    given = codec, min_8bit_size, backend, stochastic_rounding, master_weights, skip_nonfinite
    options = checked_options(given)
    group = collectives.Group(process_group, home=collectives.device_of(model))
    wrapper = wrap(model, plain(stage), group, plain_settings(ddp_options, ddp_options))
    try:
        attach(wrapper, optimizers, options, as_selectors(fp32_state))
    except Exception:
        release(wrapper)
        raise
    side_group.connect_or_warn(group)
    return wrapper, optimizer


def check_stage(stage: object, ddp_options: Mapping[str, Any]) -> None:
    if type(stage) is not int or stage not in (1, 2):
        raise ValueError(f"stage must be 1 or 2, not {stage!r}. To shard weights too, use FSDP2.")
    known = inspect.signature(DistributedDataParallel).parameters
    for name, value in ddp_options.items():
        if name not in known:
            raise TypeError(f"Neither shardq8 nor DistributedDataParallel has the option {name!r}.")
        if value == known[name].default:  # LightningCLI passes every default
            continue
        if stage == 2 and name not in _STAGE_2_OPTIONS:
            raise ValueError(f"Stage 2 does not use DDP and has no {name!r}. Use stage=1.")
        if name in ("process_group", "device_mesh"):
            raise ValueError(f"{name} cannot be set here. Use shardq8.shard(process_group=...).")
    size = ddp_options.get("bucket_cap_mb")
    if size is not None and not (isinstance(size, int | float) and size > 0):
        raise ValueError(f"bucket_cap_mb must be a positive number, not {size!r}.")


def wrap(
    module: nn.Module,
    stage: int,
    group: collectives.Group,
    options: Mapping[str, Any],
) -> nn.Module:
    with group.together():
        check_stage(stage, options)
        _check_module(module)
        inputs_to = _input_device(module, options.get("device_ids"))
    agreement.require_same(agreement.model_facts(module, {"stage": stage, **options}), group)
    for earlier in [wrapper for wrapper, its in _layouts.items() if its.module is module]:
        release(earlier)

    megabytes = options.get("bucket_cap_mb")
    bucket_bytes = int(megabytes * 2**20) if megabytes else buckets.default_bytes(module, group)
    wrapper: nn.Module
    if stage == 2:
        layout: LaneLayout = GradientLayout(module, group, bucket_bytes)
        assert isinstance(layout, GradientLayout)
        each_pass = options.get("forward_sync_buffers") is not False
        wrapper = Stage2Model(layout, inputs_to, agreement.shares_buffers(options), each_pass)
    else:
        layout = LaneLayout(module, group, bucket_bytes)
        # Without the bucket views DDP would hold every gradient twice.
        options = {"gradient_as_bucket_view": True, **options, "process_group": group.handle}
        alone = group.size == 1
        wrapper = LocalModel(module, inputs_to) if alone else Stage1Model(module, **options)
        if not alone and options["gradient_as_bucket_view"]:
            layout.view_guard = BucketViewGuard(module.parameters())
    _layouts[wrapper] = layout
    return wrapper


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
