from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardq8.checkpoint import layouts, reading, restoring
from shardq8.checkpoint.format import sealed
from shardq8.checkpoint.store.storage import PathLike
from shardq8.comm import group as collectives
from shardq8.errors import CheckpointError
from shardq8.optim.placement import dtensor
from shardq8.optim.shard_set import require_finished_steps
from shardq8.optim.wrapping import with_inner
from shardq8.parallel.api import group_of
from shardq8.parallel.wrappers import unwrapped

Optimizers = Optimizer | Sequence[Optimizer] | None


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
    optimizers, spread_over = _listed(model, optimizer)
    group, module = spread_over or _all_ranks(model), unwrapped(model)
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


def load(
    path: PathLike, model: nn.Module, optimizer: Optimizers = None, *, weights_only: bool = True
) -> Any:
    """Loads a checkpoint of either layout, and returns its `extra`. Call it on every rank.

    A checkpoint that is damaged or does not fit raises CheckpointError on every rank, and changes
    nothing. `weights_only=False` lets the file unpickle any object, and so run any code.
    """
    optimizers, spread_over = _listed(model, optimizer)
    group = spread_over or _all_ranks(model)
    group.meet("shardq8.load")
    is_whole = not any(map(dtensor.is_stage_3, model.parameters()))
    content, location, *_ = reading.read(path, group, weights_only, whole_weights=is_whole)
    with group.together(), sealed.blaming(location):
        rest = dict(content) if isinstance(content, Mapping) else {}
        weights = _take(rest, restoring.WEIGHT_KEYS, required=True)
        states = _take(rest, restoring.OPTIMIZER_KEYS, required=bool(optimizers))
        pairs = restoring.pair_optimizers(
            optimizers, [states] if isinstance(states, Mapping) else states
        )
    extra = layouts.detach(rest["extra"] if rest.keys() == {"extra"} else rest)
    restoring.restore(location, group, [(unwrapped(model), weights)], pairs)
    return extra


def _all_ranks(model: nn.Module) -> collectives.Group:
    return collectives.Group(home=collectives.device_of(model))


def _take(content: dict[str, Any], keys: Sequence[str], required: bool) -> Any:
    key = next((key for key in keys if key in content), None)
    if key is None and required:
        raise CheckpointError(f"it has none of the keys {list(keys)}")
    return content.pop(key) if key else None


def _listed(model: nn.Module, optimizer: Optimizers) -> tuple[list[Any], collectives.Group | None]:
    collectives.require_initialized_if_launched()
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    optimizers = [] if optimizer is None else list(given)
    for each in optimizers:
        if not (with_inner(each) and hasattr(each, "load_state_dict")):
            raise TypeError(
                f"Expected an optimizer or a list of them, not a {type(each).__name__}."
            )
    return optimizers, group_of(*optimizers, model)
