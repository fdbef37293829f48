"""`shard`, and its two halves, which the Lightning strategies call one at a time."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardq8._compat import c10d_private, torch_private
from shardq8._plain import plain_settings
from shardq8.comm import connections, hybrid, side_group
from shardq8.comm import group as collectives
from shardq8.config import Settings
from shardq8.optim.convert import Selector, as_selectors, checked_options
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.placement import dtensor
from shardq8.optim.shard_set import shard_set_of
from shardq8.parallel import agreement, attaching, buckets
from shardq8.parallel.bucket_views import BucketViewGuard
from shardq8.parallel.bucketed import BucketedEngine
from shardq8.parallel.engine import STAGE_3_ENGINES, ModelEngine, stage_3_engine
from shardq8.parallel.fsdp import meta_init
from shardq8.parallel.fsdp.blocks import checked_blocks, inner_first
from shardq8.parallel.replicas import HybridAllReduce
from shardq8.parallel.wrappers import LocalModel, Stage1Model, Stage2Model
from shardq8.parallel.zero2.engine import Zero2Engine

_engines: weakref.WeakKeyDictionary[nn.Module, ModelEngine] = weakref.WeakKeyDictionary()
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
    blocks: Selector | Iterable[Selector] | None = None,
    **ddp_options: Any,
) -> tuple[Any, Any]:
    """Makes a model data-parallel, and shards its optimizer's state. Call it on every rank.

    Args:
        model: A module on this rank's device, not wrapped in DistributedDataParallel.
        optimizer: One optimizer or a list of them. Each is converted in place, or left as it is
            with a warning if shardq8 has no counterpart of it.
        stage: 1 shards the state, 2 the gradients too, and 3 the weights as well.
        process_group: The ranks that train together. By default, all of them.
        codec: With the six arguments after `fp32_state`, overrides that option of the optimizers.
        fp32_state: Module types and name patterns whose parameters keep fp32 state.
        step_in_backward: At stage 2, steps each bucket during backward, and frees its gradients.
        clip_value: With `step_in_backward`, limits each element of the gradients to this size.
        compress: At stage 2, sends gradients and updates in 8 bits.
        shard_size: Shards within groups of so many consecutive ranks. By default, over all.
        blocks: At stage 3, module types and name patterns that are gathered one at a time. By
            default, the model's repeated layers.
        ddp_options: Passed to DistributedDataParallel.

    Returns:
        The wrapped model, which has `.module` and `no_sync()`, and `optimizer`.
    """
    collectives.require_initialized_if_launched()
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    given = codec, min_8bit_size, backend, stochastic_rounding, master_weights, skip_nonfinite
    options = checked_options((*given, offload))
    settings = Settings(stage, step_in_backward, clip_value, compress, shard_size, blocks)
    ddp_options, selectors = plain_settings(ddp_options, ddp_options), as_selectors(fp32_state)
    group = collectives.Group(process_group, home=collectives.device_of(model))
    group.meet("shardq8.shard")
    if settings.stage == 3:
        device = _stage_3_device(model, group, ddp_options.get("device_ids"))
        group = collectives.Group(process_group, home=device)
        with group.together():
            _check_module(model, settings.stage)
            if not stage_3_engine(model):
                attaching.check_for_stage_3(model, optimizers, options, selectors)
    wrapper = wrap(model, settings, group, ddp_options)
    try:
        attach(wrapper, optimizers, options, selectors)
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
        _check_module(module, settings.stage)
        if settings.stage == 3:
            device = _stage_3_device(module, group, options.get("device_ids"))
            blocks = [] if stage_3_engine(module) else _checked_blocks(module, settings, group)
        else:
            inputs_to = _input_device(module, options.get("device_ids"))
    facts = agreement.model_facts(module, {**vars(settings), **options})
    agreement.require_same(facts, group)
    groups = hybrid.split(group, settings.shard_size)
    connections.open_for(module, groups, settings.compress)
    for earlier in [wrapper for wrapper, its in _engines.items() if its.module is module]:
        release(earlier)
    if settings.stage == 3:
        engine, wrapper = _at_stage_3(module, groups, device, blocks, options)
    else:
        engine, wrapper = _in_lanes(module, groups, settings, inputs_to, options)
    _engines[wrapper] = engine
    return wrapper


def _in_lanes(
    module: nn.Module,
    groups: hybrid.Groups,
    settings: Settings,
    inputs_to: torch.device | None,
    options: Mapping[str, Any],
) -> tuple[ModelEngine, nn.Module]:
    megabytes, world = options.get("bucket_cap_mb"), groups.world
    bucket_bytes = int(megabytes * 2**20) if megabytes else buckets.default_bytes(module, world)
    if settings.stage == 2:
        second = Zero2Engine(module, groups, bucket_bytes, settings)
        each_pass = options.get("forward_sync_buffers") is not False
        return second, Stage2Model(second, inputs_to, agreement.shares_buffers(options), each_pass)
    first = BucketedEngine(module, groups, bucket_bytes)
    if world.size == 1:
        return first, LocalModel(module, inputs_to)
    # Without the bucket views DDP would hold every gradient twice.
    options = {"gradient_as_bucket_view": True, **options, "process_group": world.handle}
    hook = HybridAllReduce(groups).hook if 1 < groups.shard_group.size < world.size else None
    wrapper = Stage1Model(module, hook, **options)
    if options["gradient_as_bucket_view"]:
        first.view_guard = BucketViewGuard(module.parameters())
    return first, wrapper


def _at_stage_3(
    module: nn.Module,
    groups: hybrid.Groups,
    device: torch.device,
    blocks: Sequence[nn.Module],
    options: Mapping[str, Any],
) -> tuple[ModelEngine, nn.Module]:
    if groups.world.size == 1:  # there is nothing to divide
        meta_init.materialise(inner_first(module), meta_init.initialisers(module), device)
        inputs_to = None if device.type == "cpu" else device
        return _in_lanes(module.to(device), groups, Settings(), inputs_to, options)
    # DTensor and FSDP2 are slow to import.
    from shardq8.parallel.fsdp.engine import FsdpEngine
    from shardq8.parallel.fsdp.model import Stage3Model

    shares = agreement.shares_buffers(options)
    engine = stage_3_engine(module) or FsdpEngine(module, groups, device, blocks, shares)
    engine.start(ranks_may_differ=bool(options.get("find_unused_parameters")))
    return engine, Stage3Model(engine, shares and options.get("forward_sync_buffers") is not False)


def _checked_blocks(
    module: nn.Module, settings: Settings, group: collectives.Group
) -> list[nn.Module]:
    if settings.shard_size == 1 and group.size > 1:
        raise ValueError("With shard_size=1 stage 3 would shard nothing. Use stage=1.")
    return checked_blocks(module, settings.blocks)


def _stage_3_device(module: nn.Module, group: collectives.Group, device_ids: Any) -> torch.device:
    """The model need not be on it yet, since it may not fit there whole."""
    if not device_ids:
        return collectives.device_of(module) or _default_device(group)
    if len(device_ids) != 1:
        raise ValueError(f"device_ids={device_ids!r} must name this rank's one device.")
    named = torch.device(device_ids[0]) if isinstance(device_ids[0], str) else device_ids[0]
    if isinstance(named, int):
        return torch.device("cuda", named)
    if named.index is None and named.type != "cpu":
        return torch.device(named.type, torch.accelerator.current_device_index())
    return named


def _default_device(group: collectives.Group) -> torch.device:
    """A job that has NCCL beside gloo trains on its GPUs, as one with NCCL alone does."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    backends = c10d_private.backends(group.handle) if collectives.is_initialized() else {}
    if kind is not None and backends.get(kind.type, "gloo") != "gloo":
        return torch.device(kind.type, torch.accelerator.current_device_index())
    return group.device


def accumulating(wrapper: nn.Module | None) -> AbstractContextManager[None]:
    """Backward passes inside step nothing, even with `step_in_backward`."""
    engine = None if wrapper is None else _engines.get(wrapper)
    stepper = engine.stepper if isinstance(engine, Zero2Engine) else None
    return stepper.accumulating() if stepper else nullcontext()


def _check_module(module: object, stage: int) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"shardq8 shards a torch.nn.Module, not a {type(module).__name__}.")
    if isinstance(torch_private.uncompiled(module), DistributedDataParallel | LocalModel):
        raise TypeError(
            "This model is already data-parallel. Pass the plain module, with all of its "
            "optimizers in a list."
        )
    if stage_3_engine(module):
        if stage != 3:
            raise ValueError(
                "This model is sharded at stage 3, which cannot be undone. Save a checkpoint, and "
                "load it into a new model."
            )
    elif any(map(dtensor.is_stage_3, module.parameters())):
        if stage != 3 or engines_that_share(module):
            raise ValueError(
                "Stage 3 has sharded this module's weights, or those that it was copied from. "
                "Make a deepcopy inside `with shardq8.gathered(model):`, and use that."
            )
    elif any(map(dtensor.is_dtensor, module.parameters())):
        raise TypeError(
            "This model is sharded already, as by FSDP2. Use a shardq8 optimizer by itself, "
            "without shardq8.shard or ShardQ8Strategy."
        )
    if stage != 3 and meta_init.has_parameters(module):
        raise ValueError(meta_init.NEEDS_STAGE_3)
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
    attaching.attach(_engines[wrapper], optimizers, options, fp32_state, guard_embeddings)


def awaits(wrapper: nn.Module | None, optimizer: Optimizer) -> bool:
    """Whether this is a model of ours, to which the optimizer has yet to be attached."""
    engine = None if wrapper is None else _engines.get(wrapper)
    return engine is not None and not attaching.is_attached(engine, optimizer)


def release(wrapper: nn.Module) -> None:
    """Takes our hooks off the module. Its optimizers keep their state, and can still be saved."""
    if (engine := _engines.pop(wrapper, None)) is not None:
        engine.stop()
        if isinstance(wrapper, Stage1Model):
            wrapper.remove_hooks()


def wrapper_of(optimizer: Optimizer) -> nn.Module:
    """The wrapped model that holds the optimizer's first parameter."""
    first = next(param for group in optimizer.param_groups for param in group["params"])
    for wrapper, engine in _engines.items():
        is_replaced = engine in STAGE_3_ENGINES and engine.has_replaced(first)  # type: ignore[attr-defined]
        if is_replaced or any(param is first for param in wrapper.parameters()):
            return wrapper
    raise ValueError("Set up the model before its optimizer.")


def engines_that_share(module: nn.Module) -> list[ModelEngine]:
    """Returns those of several ranks whose model holds this module, or is held by it."""
    inside = set(module.modules())
    candidates = dict.fromkeys([*_engines.values(), *STAGE_3_ENGINES])
    return [
        engine
        for engine in candidates
        if engine.group.size > 1 and not inside.isdisjoint(engine.module.modules())
    ]


def group_of(*holders: object) -> collectives.Group | None:
    """The ranks over which the first of these models or optimizers is spread, if any is."""
    for holder in holders:
        holder = torch_private.uncompiled(holder) if isinstance(holder, nn.Module) else holder
        if isinstance(holder, Optimizer):
            holder = next(iter(attaching.sharded_in(holder)), holder)
        if isinstance(holder, Optimizer8bit) and isinstance(
            its := shard_set_of(holder).engine, ModelEngine
        ):
            return its.group
        if isinstance(holder, DistributedDataParallel):
            return collectives.Group(holder.process_group, home=collectives.device_of(holder))
        if isinstance(holder, nn.Module) and holder in _engines:
            return _engines[holder].group
        if isinstance(holder, nn.Module) and (sharded := stage_3_engine(holder)):
            return sharded.group
    return None
