"""Writes and loads an optimizer's file in the folder of a Trainer or an Accelerator.

It holds what the library would save, but from all ranks and with a checksum. All ranks must call.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer

from shardq8.checkpoint import reading, restoring, save
from shardq8.comm.group import Group
from shardq8.integrations.transformers import saves


def bare(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def write(optimizer: Any, path: Path, group: Group) -> None:
    with group.together():
        shards = save.optimizer_state(bare(optimizer), group, replicated=True)
    save.write(shards, saves.at(path).path, group, "single")


@contextlib.contextmanager
def loading(optimizer: Any, path: Path, group: Group, weights_only: bool = True) -> Iterator[None]:
    """Checks the file at once. The optimizer changes only if the block succeeds."""
    content, location, *_ = reading.read(saves.at(path).path, group, weights_only)
    with restoring.restoring(location, group, optimizers=[(bare(optimizer), content)]):
        yield
