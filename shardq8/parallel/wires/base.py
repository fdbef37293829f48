"""How one collective's worth of a bucket travels between the ranks."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.comm.group import Group
from shardq8.optim.placement.lanes import Lanes, Transfer

Grads = Mapping[int, Tensor | None]
"""By member of the bucket. A missing gradient counts as zero."""

Reduced = list[tuple[int, int, Tensor]]
"""A member of the bucket, an element of it, and the mean gradient from there on."""


@dataclass(eq=False)
class Wire(ABC):
    """Each method starts its collective, and returns the way to finish it."""

    group: Group
    lanes: Lanes
    transfer: Transfer
    members: Mapping[int, Tensor]
    """The bucket's parameters. Those that have left the model are missing."""

    @functools.cached_property
    def own_runs(self) -> list[tuple[int, int, int, int]]:
        """A member, the first element of it that is this rank's, its column, and how many."""
        rank, width = self.group.rank, self.lanes.width
        return [
            (patch.member, patch.start + (rank - patch.rank) * width, patch.column, patch.length)
            for patch in self.transfer.patches
            if 0 <= rank - patch.rank < patch.rows and patch.member in self.members
        ]

    def before_update(self) -> None:  # noqa: B027
        """Comes before the owners' update, which comes before `gather`."""

    @abstractmethod
    def gather(self) -> Callable[[], None]:
        """Gives every rank the weights that their owners hold."""

    @abstractmethod
    def reduce(self, grads: Grads, dtype: torch.dtype) -> Callable[[], Reduced]:
        """Gives each owner the mean of its part of the gradients."""


def copy_each(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copies the second of each pair into the first, unseen by autograd."""
    dense: list[tuple[Tensor, Tensor]] = []
    strided: list[tuple[Tensor, Tensor]] = []
    for pair in pairs:
        (dense if pair[0].is_contiguous() and pair[1].is_contiguous() else strided).append(pair)
    with torch_private.below_autograd():
        # One launch for all that are dense, which a single other pair would spoil.
        for alike in filter(None, (dense, strided)):
            targets, sources = zip(*alike, strict=True)
            torch_private.foreach_copy_(targets, sources)
