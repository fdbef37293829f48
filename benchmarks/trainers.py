"""Sets up a whole training step for each way of training that the benchmarks of steps compare.

The peers get their fastest ordinary settings: torch's fused AdamW, and gradients or parameters as
views of their buckets.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer

import shardq8

OURS: dict[str, dict[str, Any]] = {
    "stage 1": {"stage": 1},
    "stage 1, overlap": {"stage": 1, "overlap_step": True},
    "stage 2": {"stage": 2},
    "stage 2, overlap": {"stage": 2, "overlap_step": True},
    "stage 2, overlap, no_sync": {"stage": 2, "overlap_step": True},
    "stage 2, in backward": {"stage": 2, "step_in_backward": True},
    "stage 2, compress": {"stage": 2, "compress": True},
    "stage 2, compress, overlap": {"stage": 2, "compress": True, "overlap_step": True},
    "stage 2, offload": {"stage": 2, "offload": True},
    "stage 3": {"stage": 3},
    "stage 3, offload all": {"stage": 3, "offload": "all"},
    "stage 3, offload all, overlap": {"stage": 3, "offload": "all", "overlap_step": True},
}
PEERS = ("DDP", "ZeroRedundancyOptimizer", "FSDP2", "FSDP2, no resharding")
DEEPSPEED = "DeepSpeed ZeRO-2"
WHOLE_GRADIENTS = (*PEERS[:2], "stage 1", "stage 1, overlap", "stage 2, overlap, no_sync")
"""These accumulate under `no_sync`. The others save memory by reducing after each pass."""
DEFAULT_BUCKET_MB = 25


def stepper(
    name: str,
    module: nn.Sequential,
    inputs: Tensor,
    passes: int = 1,
    bucket_mb: int | None = None,
    clips: bool = False,
) -> Callable[[], None]:
    """Returns a function that takes one step, of so many forward and backward passes."""
    logging.getLogger("shardq8").setLevel(logging.WARNING)
    if name == DEEPSPEED:
        return _deepspeed_stepper(module, inputs, bucket_mb or DEFAULT_BUCKET_MB)
    model, optimizer = _wrapped(name, module, inputs.device, bucket_mb)
    unsynced = model.no_sync if name in WHOLE_GRADIENTS else contextlib.nullcontext

    def step() -> None:
        for _ in range(passes - 1):
            with unsynced():
                model(inputs).sum().backward()
        model(inputs).sum().backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def fully_sharded(module: nn.Sequential, device: str = "cpu", reshards: bool = True) -> nn.Module:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for layer in module:
        fully_shard(layer, mesh=mesh, reshard_after_forward=reshards)
    return fully_shard(module, mesh=mesh)


def _wrapped(
    name: str, module: nn.Sequential, device: torch.device, bucket_mb: int | None
) -> tuple[Any, Optimizer]:
    buckets = {"bucket_cap_mb": bucket_mb} if bucket_mb else {}
    if name in OURS:
        options = OURS[name] | (buckets if OURS[name]["stage"] < 3 else {})
        return shardq8.shard(module, AdamW(module.parameters(), fused=True), **options)
    if name.startswith("FSDP2"):
        model = fully_sharded(module, device.type, reshards=name == "FSDP2")
        return model, AdamW(module.parameters(), fused=True)
    model = DistributedDataParallel(module, gradient_as_bucket_view=True, **buckets)
    if name == "DDP":
        return model, AdamW(module.parameters(), fused=True)
    return model, ZeroRedundancyOptimizer(
        module.parameters(), AdamW, parameters_as_bucket_view=True, fused=True
    )


def _deepspeed_stepper(module: nn.Module, inputs: Tensor, bucket_mb: int) -> Callable[[], None]:
    """It is for fp32 on a CPU, and takes one pass a step."""
    from tests.optim.placement.deepspeed_on_cpu import engine_for

    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), bucket_mb * 2**20 // 4)
    optimizer = AdamW(module.parameters(), fused=True)
    engine = engine_for(module, optimizer, {"zero_optimization": {"stage": 2, **buckets}})

    def step() -> None:
        engine.backward(engine(inputs).sum())
        engine.step()

    return step
