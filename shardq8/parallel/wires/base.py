"""How one collective's worth of a bucket travels between the ranks."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.comm.group import Group
from shardq8.optim.placement.lanes import Lanes, Transfer
from shardq8.parallel.scheduler import Collectives

Grads = Mapping[int, Tensor | None]
"""A gradient for each member of the bucket. One that is None counts as zero."""

Reduced = list[tuple[int, int, Tensor]]
"""Mean gradients, each with its member of the bucket and the index of its first element."""


@dataclass(eq=False)
class Wire(ABC):
    """Carries one transfer of a bucket: gradients to their owners, and new weights back."""

    group: Group
    lanes: Lanes
    transfer: Transfer
    members: Mapping[int, Tensor]
    """The bucket's parameters. Those that have left the model are missing."""

    @functools.cached_property
    def own_shards(self) -> list[tuple[int, int, int, int]]:
        """This rank's shards in the transfer: a member, a first element, a column and a length."""
        rank, width = self.group.rank, self.lanes.width
        return [
            (patch.member, patch.start + (rank - patch.rank) * width, patch.column, patch.length)
            for patch in self.transfer.patches
            if 0 <= rank - patch.rank < patch.rows and patch.member in self.members
        ]

    def before_update(self) -> None:  # noqa: B027
        """Keeps what `gather` needs of the old weights."""

    def before_side_stream(self) -> None:  # noqa: B027
        """After the update, copies what users could change while another stream runs `gather`."""

    @abstractmethod
    def gather(self) -> Collectives[None]:
        """Gives every rank the weights that their owners hold."""

    @abstractmethod
    def reduce(self, grads: Grads, dtype: torch.dtype) -> Collectives[Reduced]:
        """Gives each owner the mean of its shards of the gradients."""


def copy_each(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copies the second of each pair into the first, unseen by autograd."""
    dense: list[tuple[Tensor, Tensor]] = []
    strided: list[tuple[Tensor, Tensor]] = []
    for pair in pairs:
        (dense if pair[0].is_contiguous() and pair[1].is_contiguous() else strided).append(pair)
    # One launch for all that are dense, which a single other pair would spoil.
    for alike in filter(None, (dense, strided)):
        targets, sources = zip(*alike, strict=True)
        with torch_private.below_autograd():
            torch_private.foreach_copy_(targets, sources)
