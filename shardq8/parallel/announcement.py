"""The line that says, at set-up, what shardq8 has made of a job."""

from collections.abc import Sequence

from torch.optim import Optimizer

from shardq8 import kernels
from shardq8._log import log
from shardq8._text import printable
from shardq8.comm.group import Group
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.shard_set import shard_set_of


def announce(
    given: Sequence[type], optimizers: Sequence[Optimizer], how: str, group: Group
) -> None:
    """`given` holds the optimizers' classes before their conversion."""
    if group.rank != 0 or not optimizers:
        return
    changes, back_ends = [], set()
    for before, optimizer in zip(given, optimizers, strict=True):
        if not isinstance(optimizer, Optimizer8bit):
            changes.append(f"{before.__name__} (as it is)")
            continue
        shards = shard_set_of(optimizer).plan().shards
        codecs = sorted({shard.codec.name for shard in shards} - {"fp32"}) or ["fp32"]
        after = f"{type(optimizer).__name__} ({', '.join(codecs)})"
        changes.append(after if before is type(optimizer) else f"{before.__name__} -> {after}")
        back_ends |= {
            kernels.name_for(shard.backend, shard.variant(shard.param.dtype), shard.param.device)
            for shard in shards
            if shard.param.requires_grad
        }
    ranks = f"{group.size} ranks over {group.transport}" if group.size > 1 else "1 rank"
    names = " and ".join(sorted(back_ends)) or "none"
    log.info(printable(f"shardq8: {', '.join(changes)}; {how}; {ranks}; back end {names}"))
