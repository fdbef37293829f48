"""Finds the optimizer's file in a folder that transformers' Trainer or an Accelerator saved."""

import re
from typing import Any, NamedTuple

from shardq8.checkpoint.format import manifest
from shardq8.checkpoint.store import folders
from shardq8.checkpoint.store.location import Location
from shardq8.cli import reading
from shardq8.errors import CheckpointError
from shardq8.integrations.transformers import saves

_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")


class Found(NamedTuple):
    optimizer: str
    """The name of the optimizer's file."""
    facts: dict[str, Any]
    """What the rest of the folder adds to the report."""


def look_at(location: Location) -> Found | None:
    """Describes a save of a Trainer or an Accelerator, and returns None for any other path."""
    names = location.names() if location.is_folder() else []
    if folders.MANIFEST in names:
        return None
    optimizer = next(
        (name for name in (saves.OPTIMIZER, saves.accelerates_optimizer(0)) if name in names),
        None,
    )
    step = _finished_step(location) if saves.TRAINER_STATE in names else None
    is_trainers = saves.CHECKPOINT.fullmatch(location.name) and "training_args.bin" in names
    if is_trainers and step is None:
        raise CheckpointError(
            f"The save of {location} did not finish: it has no whole {saves.TRAINER_STATE}. "
            "Use an earlier checkpoint."
        )
    if optimizer is None:
        if inside := saves.newest_first(location):
            raise CheckpointError(
                f"{location} is a Trainer's output folder. Pass one of its checkpoints, such as "
                f"{location / inside[0]}."
            )
        if step is not None:
            raise CheckpointError(
                f"{location} has no {saves.OPTIMIZER}. The Trainer saved it with save_only_model, "
                "or in a format of DeepSpeed's or FSDP's that this command does not read."
            )
        return None
    sizes = {name: (location / name).size() for name in names if (location / name).is_file()}
    weights = [size for name, size in sizes.items() if _WEIGHTS.fullmatch(name)]
    facts = {
        "path": location.path,
        "layout": "accelerate" if step is None else "trainer",
        "bytes": sum(sizes.values()),
        "weight_bytes": sum(weights) or None,
    }
    return Found(optimizer, facts if step is None else facts | {"step": step})


def _finished_step(location: Location) -> int | None:
    state = location / saves.TRAINER_STATE
    if not state.is_file() or state.size() > manifest.MOST_BYTES:
        raise CheckpointError(f"{state} is no file of up to {manifest.MOST_BYTES} bytes.")
    with reading.blaming(state):
        return saves.finished_step(location)
