"""The wire for a bucket that is not divided: it has one owner, or every rank holds all of it."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from shardq8.optim.placement.lanes import OneLane
from shardq8.parallel.wires.base import Grads, Reduced, Wire, copy_each


class FlatWire(Wire):
    lanes: OneLane

    def gather(self) -> Callable[[], None]:
        owner, weights = self.lanes.owner, [param.data for param in self.members.values()]
        assert owner is not None
        if len(weights) == 1 and weights[0].is_contiguous():
            return self.group.start_broadcast(weights[0], owner)
        flat = self._buffer(functools.reduce(torch.promote_types, {w.dtype for w in weights}))
        pairs = [(area, self.members[member].data) for member, area in self._areas(flat)]
        if self.group.rank == owner:
            copy_each(pairs)
        wait = self.group.start_broadcast(flat, owner)

        def finish() -> None:
            wait()
            if self.group.rank != owner:
                copy_each([(weight, area) for area, weight in pairs])

        return finish

    def reduce(self, grads: Grads, dtype: torch.dtype) -> Callable[[], Reduced]:
        flat, pairs = self._buffer(dtype), []
        for member, area in self._areas(flat):
            if (grad := grads[member]) is None:
                area.zero_()
            else:
                pairs.append((area, grad))
        copy_each(pairs)
        wait = self.group.start_sum(flat.div_(self.group.size), self.lanes.owner)

        def finish() -> Reduced:
            wait()
            if self.lanes.owner not in (None, self.group.rank):
                return []
            return [(member, 0, area.view(-1)) for member, area in self._areas(flat)]

        return finish

    def _buffer(self, dtype: torch.dtype) -> Tensor:
        device = next(iter(self.members.values())).device
        with torch.inference_mode(False):
            return torch.empty(self.lanes.width, dtype=dtype, device=device)

    def _areas(self, flat: Tensor) -> Iterator[tuple[int, Tensor]]:
        for member, param in self.members.items():
            yield (
                member,
                flat.narrow(0, self.lanes.offsets[member], param.numel()).view(param.shape),
            )
