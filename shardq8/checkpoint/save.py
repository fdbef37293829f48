"""`shardq8.save`."""

from concurrent.futures import Future
from typing import Any

from torch import nn

from shardq8.checkpoint import layouts
from shardq8.checkpoint.arguments import Optimizers, all_ranks, listed
from shardq8.checkpoint.store.storage import PathLike
from shardq8.optim.shard_set import require_finished_steps
from shardq8.parallel.wrappers import unwrapped


def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    layout: str = "single",
    extra: Any = None,
    *,
    background: bool = False,
) -> Future[None] | None:
    """Saves a checkpoint that loads on any number of ranks. Call it on every rank.

    Whatever happens, `path` holds either what it held before or the whole new checkpoint.

    Args:
        path: A local path, or a URL that fsspec knows.
        model: The model, wrapped or not.
        optimizer: One optimizer, a list of them, or None for the weights alone.
        layout: "single" for one torch file, or "sharded" for a folder with a file per rank.
        extra: Anything else to keep, such as a scheduler's state dict. Rank 0's is saved.
        background: Return once this rank's part is copied, with a Future for the rest.
    """
    optimizers, spread_over = listed(model, optimizer)
    group, module = spread_over or all_ranks(model), unwrapped(model)
    group.meet("shardq8.save", way_out=layouts.EVERY_RANK_SAVES)
    with group.together():
        require_finished_steps([module])
        content = {
            "state_dict": module.state_dict(),
            "optimizer_states": [
                layouts.shares_of(each, group, bool(spread_over)) for each in optimizers
            ],
            "extra": extra,
        }
    alike = layouts.replicated_weights(module) if spread_over or group.size == 1 else []
    return layouts.write(content, path, group, layout, alike, background)
