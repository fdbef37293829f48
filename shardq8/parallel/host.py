"""What `offload="all"` needs of the host: enough memory, and this rank's share of the cores."""

import os
from pathlib import Path

import psutil
import torch
from torch import nn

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


def bytes_for(module: nn.Module, config: Config, ranks: int) -> tuple[int, int]:
    """Returns one rank's bytes of weights and gradients, and of state if the rule is Adam's."""
    options, pinned, state = config.optimizer_options, 0, 0
    fields = codec_named(options.get("codec", "lattice")).fields(Adam())
    for param in module.parameters():
        count = param.numel() // len(param) * -(-len(param) // ranks) if param.numel() > 1 else 0
        pinned += count * param.itemsize * (1 + param.requires_grad)
        extra = [CORRECTION] * (param.itemsize == 2 and options.get("master_weights", False))
        state += param.requires_grad * sum(
            f.length(count) * f.dtype.itemsize for f in (*fields, *extra)
        )
    return pinned, state


def require_memory(rank_bytes: int, world_size: int) -> None:
    ranks = local_ranks(world_size)
    if (needed := ranks * rank_bytes) > (available := memory_bytes()):
        raise MemoryError(
            f'offload="all" needs {format_bytes(needed)} of host memory for the weights, gradients '
            f"and optimizer state of this machine's {ranks} rank{'s' * (ranks > 1)}, and it has "
            f'{format_bytes(available)}. Train in bfloat16, pass codec="lattice4", freeze some '
            "weights or use more machines. `shardq8 plan` compares these."
        )


def use_share_of_cores(world_size: int) -> None:
    """torchrun leaves each rank one thread, on which the step would take many times as long."""
    by_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    # The environment that torchrun started with shows whether the user chose that number.
    if by_torchrun and torch.get_num_threads() == 1 and not _launcher_had("OMP_NUM_THREADS"):
        share = (psutil.cpu_count() or 1) // local_ranks(world_size)
        torch.set_num_threads(max(min(share, len(os.sched_getaffinity(0))), 1))


def _launcher_had(variable: str) -> bool:
    return variable in psutil.Process(os.getppid()).environ()
