"""The ways of training on several ranks that the benchmarks of the network compare."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import shardq8

POWER_SGD_RANK = 4
SHARDED: dict[str, dict[str, Any]] = {
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2},
    "compress": {"stage": 2, "compress": True},
    "compress, step_in_backward": {"stage": 2, "compress": True, "step_in_backward": True},
    "stage 1, shard_size=2": {"stage": 1, "shard_size": 2},
    "stage 2, shard_size=2": {"stage": 2, "shard_size": 2},
    "compress, shard_size=2": {"stage": 2, "compress": True, "shard_size": 2},
    "compress, shard_size=1": {"stage": 2, "compress": True, "shard_size": 1},
    "compress, shard_size=4": {"stage": 2, "compress": True, "shard_size": 4},
}
NAMES = ("DDP", "bf16_compress_hook", "PowerSGD", *SHARDED)


def _bf16(state: None, bucket: dist.GradBucket) -> Future[Tensor]:
    """DDP refuses a hook of the original's name without NCCL, though gloo can sum bf16."""
    return default_hooks.bf16_compress_hook(state, bucket)


def _power_sgd(state: powerSGD_hook.PowerSGDState, bucket: dist.GradBucket) -> Future[Tensor]:
    """One bucket at a time. The hook starts collectives from gloo's threads, in no fixed order."""
    buffer = bucket.buffer()
    bucket.set_buffer(buffer.float())  # many CPUs multiply bf16 matrices several times slower
    future: Future[Tensor] = Future()
    future.set_result(buffer.copy_(powerSGD_hook.powerSGD_hook(state, bucket).wait()))
    return future


def wrap(name: str, module: nn.Module, optimizer: Optimizer, exact_steps: int = 2) -> nn.Module:
    """PowerSGD starts to compress after `exact_steps`, which must be at least 2."""
    if name in SHARDED:
        return shardq8.shard(module, optimizer, **SHARDED[name])[0]
    model = DistributedDataParallel(module, gradient_as_bucket_view=True)
    if name == "bf16_compress_hook":
        model.register_comm_hook(None, _bf16)
    elif name == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(None, POWER_SGD_RANK, exact_steps)
        model.register_comm_hook(state, _power_sgd)
    return model


def runs_on(name: str, size: int) -> bool:
    """Groups need more ranks than one of them holds."""
    group = SHARDED.get(name, {}).get("shard_size", 1)
    return size > group and size % group == 0
