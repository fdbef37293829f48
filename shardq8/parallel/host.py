"""What `offload="all"` needs of the host: enough memory, and this rank's share of the cores."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import nn
from torch.optim import Optimizer

from shardq8._text import format_bytes
from shardq8.codecs import CORRECTION, codec_named
from shardq8.config import Config
from shardq8.rules.adam import Adam

_CONTAINERS_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_bytes() -> int:
    """Returns the machine's memory, or its container's if that is less."""
    limit = _CONTAINERS_LIMIT.read_text().strip() if _CONTAINERS_LIMIT.exists() else ""
    total = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdigit() else total


def local_ranks(world_size: int) -> int:
    """Returns how many ranks share this machine: as torchrun says, or else one for each GPU."""
    return int(
        os.environ.get("LOCAL_WORLD_SIZE") or min(world_size, torch.cuda.device_count()) or 1
    )


class Bytes(NamedTuple):
    """What one rank needs of the host's memory."""

    weights_and_gradients: int
    state: int
    """The optimizer's, if its rule is Adam's."""
    for_fp32_sums: int
    """What gradients take in addition once they accumulate under `master_weights`."""


def bytes_for(
    module: nn.Module, config: Config, ranks: int, optimizers: Iterable[Optimizer] = ()
) -> Bytes:
    """Counts one rank's bytes. Options that the job leaves open come from the optimizers given."""
    groups = (group for each in optimizers for group in each.param_groups)
    group_of = {id(param): group for group in groups for param in group["params"]}
    pinned = state = for_fp32_sums = 0
    for param in module.parameters():
        count = param.numel() // len(param) * -(-len(param) // ranks) if param.numel() > 1 else 0
        pinned += count * param.itemsize * (1 + param.requires_grad)
        if param.requires_grad:
            options = {**group_of.get(id(param), {}), **config.optimizer_options}
            is_corrected = param.itemsize == 2 and bool(options.get("master_weights"))
            fields = codec_named(options.get("codec") or "lattice").fields(Adam())
            fields = [*fields, *[CORRECTION] * is_corrected]
            state += sum(field.length(count) * field.dtype.itemsize for field in fields)
            for_fp32_sums += 2 * count * is_corrected
    return Bytes(pinned, state, for_fp32_sums)


def require_memory(own: Bytes, world_size: int, accumulates: bool = False) -> None:
    ranks = local_ranks(world_size)
    needed = ranks * (own.weights_and_gradients + own.state + own.for_fp32_sums * accumulates)
    if needed <= (available := memory_bytes()):
        return
    first = "Train in bfloat16"
    if accumulates:
        first = "With master_weights, accumulated gradients are fp32. Step after each batch"
    raise MemoryError(
        f'offload="all" needs {format_bytes(needed)} of host memory for the weights, gradients '
        f"and optimizer state of this machine's {ranks} rank{'s' * (ranks > 1)}, and it has "
        f'{format_bytes(available)}. {first}, pass codec="lattice4", freeze some '
        "weights or use more machines. `shardq8 plan` compares these."
    )


def use_share_of_cores(world_size: int) -> None:
    """Divides the cores among the ranks, where torchrun has left each a single thread."""
    by_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    # The environment that torchrun started with shows whether the user chose that number.
    if by_torchrun and torch.get_num_threads() == 1 and not _launcher_had("OMP_NUM_THREADS"):
        share = (psutil.cpu_count() or 1) // local_ranks(world_size)
        torch.set_num_threads(max(min(share, len(os.sched_getaffinity(0))), 1))


def _launcher_had(variable: str) -> bool:
    return variable in psutil.Process(os.getppid()).environ()
