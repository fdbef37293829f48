"""`shard`, and the choice of an engine. Integrations call `wrap`, and attach optimizers later."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardq8._compat import torch_private
from shardq8.comm import connections, hybrid, side_group
from shardq8.comm.group import Group, device_of, require_initialized_if_launched
from shardq8.config import Config, shows_options
from shardq8.optim.placement import dtensor
from shardq8.parallel import activation_checkpointing, agreement
from shardq8.parallel.engine import ModelEngine, make_way
from shardq8.parallel.wrappers import LocalModel
from shardq8.parallel.zero1.engine import Zero1Engine
from shardq8.parallel.zero2.engine import Zero2Engine

after_sharding_weights: list[Callable[[nn.Module], None]] = []
"""Through this, checkpoint/export/saving.py takes over the model's `save_pretrained`."""


@shows_options
def shard(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    stage: int = Config.stage,
    process_group: dist.ProcessGroup | None = None,
    **ddp_options: Any,
) -> tuple[Any, Any]:
    """Makes a model data-parallel, and shards its optimizer's state. Call it on every rank.

    Args:
        model: A module on this rank's device, not wrapped in DistributedDataParallel.
        optimizer: One optimizer or a list of them. Each is converted in place, or left as it is
            with a warning if shardq8 has no counterpart of it.
        process_group: The ranks that train together. By default, all of them.
        ddp_options: Passed to DistributedDataParallel.

    Returns:
        The wrapped model, which has `.module` and `no_sync()`, and `optimizer`.
    """
    require_initialized_if_launched()
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    config = Config.taken_from(ddp_options, stage=stage).with_ddp_options(ddp_options)
    group = Group(process_group, home=device_of(model))
    group.meet("shardq8.shard")
    group = Group(process_group, home=_engine_class(config).device_for(model, config, group))
    wrapper, engine = wrap(model, config, group, optimizers)
    try:
        engine.attach(optimizers)
    except Exception:
        engine.release()
        raise
    side_group.connect_or_warn(group)
    return wrapper, optimizer


def wrap(
    module: nn.Module, config: Config, group: Group, optimizers: Sequence[Optimizer] = ()
) -> tuple[nn.Module, ModelEngine]:
    """Starts a model's job on every rank. It lasts for as long as the wrapper is kept."""
    engine_class = _engine_class(config)
    with group.together():
        _check_module(module)
        engine_class.check(module, config, group, optimizers)
        activation_checkpointing.named_blocks(module, config)
    agreement.require_same(agreement.model_facts(module, config), group)
    groups = hybrid.split(group, config.shard_size)
    connections.open_for(module, groups)
    rivals = make_way(module, engine_class)
    engine = engine_class.create(module, config, groups)
    engine.note_rivals(rivals)
    for hook in after_sharding_weights if engine.shards_weights else ():
        hook(module)
    return engine.wrap(), engine


def _engine_class(config: Config) -> type[ModelEngine]:
    if config.shards_weights:
        from shardq8.parallel.fsdp.engine import FsdpEngine  # DTensor is slow to import

        return FsdpEngine
    return {1: Zero1Engine, 2: Zero2Engine}[config.stage]


def _check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"shardq8 shards a torch.nn.Module, not a {type(module).__name__}.")
    if isinstance(torch_private.uncompiled(module), DistributedDataParallel | LocalModel):
        raise TypeError(
            "This model is already data-parallel. Pass the plain module, with all of its "
            "optimizers in a list."
        )
    params = list(module.parameters())
    if any(map(dtensor.is_dtensor, params)) and not any(map(dtensor.is_stage_3, params)):
        raise TypeError(
            "This model is sharded already, as by FSDP2. Use a shardq8 optimizer by itself, "
            "without shardq8.shard or ShardQ8Strategy."
        )
    if any(map(nn.parameter.is_lazy, params)):
        raise ValueError("This model has lazy modules. Run one forward pass before sharding it.")
