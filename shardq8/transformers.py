"""Sharded state under transformers' Trainer, its subclasses such as TRL's, and Accelerate."""

from collections.abc import Iterable
from typing import Any, TypeVar

from accelerate import Accelerator

from shardq8._plain import plain, plain_settings
from shardq8.config import Settings
from shardq8.integrations.transformers import accelerator, refusals
from shardq8.optim.convert import Selector, as_selectors, checked_options

__all__ = ["shard"]

_Target = TypeVar("_Target")


def shard(
    target: _Target,
    /,
    stage: int = 1,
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
) -> _Target:
    """Makes a Trainer or an Accelerator train with sharded 8-bit state. Call it on every rank.

    The optimizer is built as it would be without this call, and is then converted in place.
    In a Trainer's FSDP2 or DeepSpeed mode that engine does the sharding, and only `codec`,
    `fp32_state` and the optimizers' other options apply.

    Args:
        target: A Trainer before its `train`, or an Accelerator before its `prepare`.
        stage: 1 shards the state, and 2 the gradients too.
        codec: This and the other keywords are those of `shardq8.shard`.
        ddp_options: Passed to DistributedDataParallel, over those that `target` has.

    Returns:
        `target`, which is changed in place.
    """
    if plain(stage) == 3:
        raise ValueError(refusals.NO_STAGE_3)
    if plain(stage) not in (1, 2):
        raise ValueError(f"stage must be 1 or 2, not {stage!r}.")
    given = codec, min_8bit_size, backend, stochastic_rounding, master_weights, skip_nonfinite
    request = accelerator.Request(
        Settings(stage, step_in_backward, clip_value, compress, shard_size),
        checked_options((*given, offload)),
        as_selectors(fp32_state),
        plain_settings(ddp_options, ddp_options),
    )
    if isinstance(target, Accelerator):
        accelerator.adapt(target, request)
    else:
        # Accelerate's users need not have transformers.
        from shardq8.integrations.transformers import trainer

        trainer.adapt(target, request)
    return target
