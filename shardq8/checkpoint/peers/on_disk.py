"""Reads single files of another library's folder, and tensors that are still in them."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardq8._on_disk import OnDisk
from shardq8.checkpoint.format import sealed
from shardq8.checkpoint.store import reader
from shardq8.checkpoint.store.location import Location
from shardq8.errors import CheckpointError

TRAINERS_KEY = "pytorch-lightning_version"


@dataclass(frozen=True, eq=False)
class TensorOnDisk(OnDisk):
    """Stands for a weight or a moment in another library's files."""

    shape: torch.Size
    dtype: torch.dtype
    read_some: Callable[[int, int], Tensor]
    """Returns a range of the row-major elements, and is never given an empty range."""

    def read(self, start: int, stop: int) -> Tensor:
        if start < stop:
            return self.read_some(start, stop)
        return torch.empty(0, dtype=self.dtype, device="cpu")


def load_file(location: Location, weights_only: bool | None, verify: bool = True) -> Any:
    """Maps a file of torch.save, after comparing its records with their checksums."""
    try:
        with ExitStack() as files:
            file = reader.open_whole(location, files)
            return sealed.load(file, weights_only, sealed.verify(file).plain if verify else True)
    except CheckpointError as error:
        raise CheckpointError(f"in {location.name}, {error}") from error
