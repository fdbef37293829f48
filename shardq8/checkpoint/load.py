"""`shardq8.load` takes checkpoints (reading.py, restoring.py) and pretrained weights."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from shardq8._log import log
from shardq8.checkpoint import pretrained, reading, restoring
from shardq8.checkpoint.arguments import Optimizers, all_ranks, listed
from shardq8.checkpoint.background import BACKGROUND
from shardq8.checkpoint.failures import dropping_locals
from shardq8.checkpoint.format import pretrained as pretrained_files
from shardq8.checkpoint.format import sealed
from shardq8.checkpoint.format.pretrained import Weights
from shardq8.checkpoint.store import folders
from shardq8.checkpoint.store.location import Location, PathLike
from shardq8.comm import group as collectives
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError
from shardq8.optim.placement import dtensor
from shardq8.parallel.wrappers import unwrapped

_CALL, _FAILED = "shardq8.load", "failed: "
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors", ".json")


@dropping_locals()
def load(
    path: PathLike | Mapping[str, Any],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
    weights_only: bool = True,
) -> Any:
    """Loads a checkpoint or pretrained weights, and returns any `extra`. Call it on every rank.

    What is damaged or does not fit raises CheckpointError, and changes nothing.

    Args:
        path: A local path or a URL. It names a checkpoint of either layout, a Hugging Face folder
            or its index, a safetensors file, a file with a bare state dict, or a sharded checkpoint
            of FSDP or DeepSpeed. It may also be a state dict itself.
        model: The model, wrapped or not. For pretrained weights it may be on the meta device.
        optimizer: One optimizer, a list of them, or None for the weights alone.
        strict: If False, weights that the file lacks, such as a new head's, are no error.
        weights_only: If False, the file may unpickle any object, and so run any code.
    """
    # A LightningModule's `__init__` runs before the ranks are connected.
    is_early = (
        optimizer is None and isinstance(model, nn.Module) and not collectives.is_initialized()
    )
    optimizers, spread_over = ([], None) if is_early else listed(model, optimizer)
    group = spread_over or all_ranks(model)
    if optimizers:
        group.meet(_CALL)
    elif found := _agree_on_pretrained(path, group, weights_only):
        return _load_pretrained(_origin(path), found, model, group, strict)
    if isinstance(path, Mapping):
        raise TypeError("A state dict holds only a model's weights. Leave the optimizer out.")
    try:
        collectives.require_initialized_if_launched()
    except RuntimeError:
        _refuse_a_hub_name(path)  # pretrained weights would not have needed the ranks
        raise
    is_whole = not any(map(dtensor.is_stage_3, model.parameters()))
    try:
        content, location, *_ = reading.read(path, group, weights_only, whole_weights=is_whole)
    except CheckpointError as error:
        _explain(error, Location.of(path), bool(optimizers))
        raise
    except FileNotFoundError:
        if not optimizers:
            _refuse_a_hub_name(path)
        raise
    if not optimizers and pretrained_files.is_state_dict(content):  # which only rank 0 could read
        return _load_pretrained(location, Weights(content), model, group, strict)
    with group.together(), sealed.blaming(location):
        rest = dict(content) if isinstance(content, Mapping) else {}
        weights = _take(rest, restoring.WEIGHT_KEYS, required=True)
        states = _take(rest, restoring.OPTIMIZER_KEYS, required=bool(optimizers))
        pairs = restoring.pair_optimizers(
            optimizers, [states] if isinstance(states, Mapping) else states
        )
    extra = reading.detach(rest["extra"] if rest.keys() == {"extra"} else rest)
    restoring.restore(location, group, [(unwrapped(model), weights)], pairs, strict)
    return extra


def _origin(path: PathLike | Mapping[str, Any]) -> object:
    return "the state dict" if isinstance(path, Mapping) else Location.of(path)


def _find_pretrained(path: PathLike | Mapping[str, Any], weights_only: bool) -> Weights | None:
    if isinstance(path, Mapping):
        if not pretrained_files.is_state_dict(path):
            raise TypeError("Expected a path, or a model's state dict with a tensor for each name.")
        return Weights(path)
    BACKGROUND.wait()
    return pretrained_files.find(Location.of(path), weights_only)


def _agree_on_pretrained(
    path: PathLike | Mapping[str, Any], group: Group, weights_only: bool
) -> Weights | None:
    """Lets the ranks meet. Returns None on all of them if they are to read a checkpoint."""
    try:
        found = _find_pretrained(path, weights_only)
    except Exception as error:
        group.meet(_CALL, f"{_FAILED}{error}")
        raise
    notes = group.meet(_CALL, found.fingerprint() if found else "")
    for rank, note in enumerate(notes):
        if note.startswith(_FAILED):
            raise CheckpointError(f"{note.removeprefix(_FAILED)} This happened on rank {rank}.")
    if len(set(notes)) == 1:
        return found
    if "" in notes and group.rank_zeros(not found or bool(found.archives)):
        return None  # rank 0 passes a torch file on to the ranks that cannot see it
    rank = next(rank for rank, note in enumerate(notes) if note != notes[0])
    raise CheckpointError(
        f"Cannot load {_origin(path)}: ranks 0 and {rank} did not find the same weights. Each rank "
        "reads its own rows, so give all of them the same files, or a URL."
    )


def _load_pretrained(
    origin: object, weights: Weights, model: nn.Module, group: Group, strict: bool
) -> None:
    is_first = group.rank == 0
    if group.size > 1 and group.device.type != "cpu" and collectives.device_of(model) is None:
        group = Group(alone=True)  # nothing says yet which GPU is this rank's
    with group.together():
        pretrained_files.verify(weights.archives, group.rank, group.size)
    warnings = pretrained.restore(origin, group, unwrapped(model), weights, strict)
    for warning in warnings if is_first else ():
        log.warning("%s", warning)


def _refuse_a_hub_name(path: PathLike) -> None:
    """Raises if nothing is at the path, and it is spelled like a model's name on the Hub."""
    name = os.fsdecode(path)
    if _HUB_NAME.fullmatch(name) and not (name.endswith(_FILE_SUFFIXES) or os.path.lexists(name)):
        raise FileNotFoundError(
            f"Checkpoint file not found: {Location.of(path)}. If {name!r} is a model on the Hub, "
            f"pass the folder that huggingface_hub.snapshot_download({name!r}) returns."
        ) from None


def _explain(error: CheckpointError, location: Location, has_optimizers: bool) -> None:
    """Says more, if what is no checkpoint was meant to be pretrained weights."""
    found = None
    with contextlib.suppress(CheckpointError, OSError):
        if has_optimizers:
            found = pretrained_files.find(location, weights_only=True)
        elif location.is_folder() and not (location / folders.MANIFEST).is_file():
            error.add_note(f"Nor does it hold any of {', '.join(pretrained_files.FILE_NAMES)}.")
            error.add_note(pretrained_files.advice_on(location))
    if found:
        raise CheckpointError(
            f"Cannot load {location}: it holds no optimizer state, only weights. Leave the "
            "optimizer out."
        ) from None


def _take(content: dict[str, Any], keys: Sequence[str], required: bool) -> Any:
    key = next((key for key in keys if key in content), None)
    if key is None and required:
        raise CheckpointError(f"it has none of the keys {list(keys)}")
    return content.pop(key) if key else None
