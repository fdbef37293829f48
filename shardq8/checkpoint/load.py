"""`shardq8.load`, which finds a checkpoint (reading.py) and puts it in place (restoring.py)."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from shardq8.checkpoint import reading, restoring
from shardq8.checkpoint.arguments import Optimizers, all_ranks, listed
from shardq8.checkpoint.format import sealed
from shardq8.checkpoint.store.location import PathLike
from shardq8.errors import CheckpointError
from shardq8.optim.placement import dtensor
from shardq8.parallel.wrappers import unwrapped


def load(
    path: PathLike, model: nn.Module, optimizer: Optimizers = None, *, weights_only: bool = True
) -> Any:
    """Loads a checkpoint of either layout, and returns its `extra`. Call it on every rank.

    A checkpoint that is damaged or does not fit raises CheckpointError on every rank, and changes
    nothing. `weights_only=False` lets the file unpickle any object, and so run any code.
    """
    optimizers, spread_over = listed(model, optimizer)
    group = spread_over or all_ranks(model)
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
    extra = reading.detach(rest["extra"] if rest.keys() == {"extra"} else rest)
    restoring.restore(location, group, [(unwrapped(model), weights)], pairs)
    return extra


def _take(content: dict[str, Any], keys: Sequence[str], required: bool) -> Any:
    key = next((key for key in keys if key in content), None)
    if key is None and required:
        raise CheckpointError(f"it has none of the keys {list(keys)}")
    return content.pop(key) if key else None
