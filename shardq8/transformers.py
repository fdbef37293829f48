"""Sharded state under transformers' Trainer, its subclasses such as TRL's, and Accelerate."""

from typing import Any, TypeVar, cast

from accelerate import Accelerator

from shardq8.config import Config, shows_options
from shardq8.integrations.transformers import accelerator

__all__ = ["shard"]

_Target = TypeVar("_Target")


@shows_options
def shard(target: _Target, /, stage: int = Config.stage, **ddp_options: Any) -> _Target:
    """Makes a Trainer or an Accelerator train with sharded 8-bit state. Call it on every rank.

    The optimizer is built as it would be without this call, and is then converted in place.
    Stage 3 also shards the models that only evaluate, such as DPO's reference model.
    In a Trainer's FSDP2 or DeepSpeed mode that library does the sharding, and only `codec`,
    `fp32_state` and the optimizers' other options apply.

    Args:
        target: A Trainer before its `train`, or an Accelerator before its `prepare`. A Trainer's
            constructor moves the whole model to the GPU. If it does not fit, pass the class:
            `shard(Trainer, stage=3)(model, args, ...)`.
        ddp_options: Passed to DistributedDataParallel, over those that `target` has.

    Returns:
        `target`, which is changed in place. For a class, a subclass of it.
    """
    config = Config.taken_from(ddp_options, stage=stage).with_ddp_options(ddp_options)
    if isinstance(target, Accelerator):
        accelerator.adapt(target, config)
    else:
        # Accelerate's users need not have transformers.
        from shardq8.integrations.transformers import trainer

        if isinstance(target, type):
            return cast(_Target, trainer.adapted_class(target, config))
        trainer.adapt(target, config)
    return target
