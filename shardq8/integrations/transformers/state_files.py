"""An optimizer's file: the state dict that the library would save, but gathered and sealed.

Each function is a collective.
"""

from pathlib import Path
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer

from shardq8.checkpoint import layouts, reading, restoring
from shardq8.comm.group import Group


def bare(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def save(optimizer: Any, path: Path, group: Group) -> None:
    with group.together():
        shares = layouts.shares_of(bare(optimizer), group, replicated=True)
    layouts.write(shares, path, group, "single")


def load(optimizer: Any, path: Path, group: Group, weights_only: bool = True) -> None:
    content, location, *_ = reading.read(path, group, weights_only)
    restoring.restore(location, group, optimizers=[(bare(optimizer), content)])
