"""Sharded state under transformers' Trainer, its subclasses such as TRL's, and Accelerate."""

from typing import Any, TypeVar

from accelerate import Accelerator

from shardq8.config import Config, shows_options
from shardq8.integrations.transformers import accelerator, refusals

__all__ = ["shard"]

_Target = TypeVar("_Target")


@shows_options
def shard(target: _Target, /, stage: int = Config.stage, **ddp_options: Any) -> _Target:
    """Makes a Trainer or an Accelerator train with sharded 8-bit state. Call it on every rank.

    The optimizer is built as it would be without this call, and is then converted in place.
    In a Trainer's FSDP2 or DeepSpeed mode that library does the sharding, and only `codec`,
    `fp32_state` and the optimizers' other options apply.

    Args:
        target: A Trainer before its `train`, or an Accelerator before its `prepare`.
        ddp_options: Passed to DistributedDataParallel, over those that `target` has.

    Returns:
        `target`, which is changed in place.
    """
    config = Config.taken_from(ddp_options, stage=stage).with_ddp_options(ddp_options)
    if config.shards_weights:
        raise ValueError(refusals.NO_STAGE_3)
    if isinstance(target, Accelerator):
        accelerator.adapt(target, config)
    else:
        # Accelerate's users need not have transformers.
        from shardq8.integrations.transformers import trainer

        trainer.adapt(target, config)
    return target
