"""The wire for large tensors on CPUs, where packing would take longer than sending."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.parallel.scheduler import Collectives
from shardq8.parallel.wires.base import Grads, Reduced, Wire


class DirectWire(Wire):
    """Sends each shard from rank to rank as it is."""

    def gather(self) -> Collectives[None]:
        sends, receives, copies = [], [], []
        for member, start, stop, owner in self._shards():
            weights = self.members[member].data
            values = _rowmajor.read(weights, start, stop)
            if owner == self.group.rank:
                sends += [(values, peer) for peer in self.group.peers]
            else:
                receives.append((values, owner))
                if not weights.is_contiguous():
                    copies.append((weights, start, values))
        pending = self.group.exchange(sends, receives)
        yield
        pending.wait()
        for weights, start, values in copies:
            _rowmajor.write(weights, start, values)

    def reduce(self, grads: Grads, dtype: torch.dtype) -> Collectives[Reduced]:
        group, like = self.group, torch.empty(0, dtype=dtype, device="cpu")
        sends, own = [], []
        receives: list[tuple[Tensor, int]] = []
        for member, start, stop, owner in self._shards():
            grad, count = grads[member], stop - start
            values = like.new_zeros(count) if grad is None else _rowmajor.read(grad, start, stop)
            if owner == group.rank:
                incoming = [like.new_empty(count) for _ in group.peers]
                receives += zip(incoming, group.peers, strict=True)
                own.append((member, start, [*incoming, values]))
            else:
                sends.append((values.to(dtype), owner))
        pending = group.exchange(sends, receives)
        del grads, sends
        yield
        pending.wait()
        reduced = []
        for member, start, (first, *others) in own:
            mean = first.float().mul_(1 / group.size)
            for other in others:
                mean.add_(other, alpha=1 / group.size)
            reduced.append((member, start, mean.to(dtype)))
        return reduced

    def _shards(self) -> Iterator[tuple[int, int, int, int]]:
        """Yields every rank's shards: a member of the bucket, a range of elements, and a rank."""
        for patch in self.transfer.patches:
            for row in range(patch.rows if patch.member in self.members else 0):
                start = patch.start + row * self.lanes.width
                yield patch.member, start, start + patch.length, patch.rank + row
