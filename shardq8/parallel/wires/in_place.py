"""The wire for large tensors on GPUs: NCCL reads each gradient and writes each weight directly."""

import functools

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.parallel.scheduler import Collectives
from shardq8.parallel.wires.base import Grads, Reduced, Wire, copy_each


class InPlaceWire(Wire):
    """Carries a bucket of `EqualShards`. Each member has a collective, and all share one launch."""

    @functools.cached_property
    def own_shards(self) -> list[tuple[int, int, int, int]]:
        return [
            (patch.member, self.group.rank * patch.length, patch.column, patch.length)
            for patch in self.transfer.patches
            if patch.member in self.members
        ]

    def gather(self) -> Collectives[None]:
        dtype = functools.reduce(torch.promote_types, {p.dtype for p in self.members.values()})
        wholes, shards, copies = [], [], []
        with torch_private.below_autograd():
            for member, start, _, count in self.own_shards:
                whole = param = self.members[member]
                if param.dtype != dtype or not param.is_contiguous():  # since it was placed
                    whole = _dense_copy(param, dtype)
                    copies.append((param, whole))
                wholes.append(whole)
                shards.append(whole.as_strided((count,), (1,), whole.storage_offset() + start))
            pending = self.group.all_gather_each(wholes, shards)
        yield
        pending.wait()
        copy_each(copies)

    def reduce(self, grads: Grads, dtype: torch.dtype) -> Collectives[Reduced]:
        wholes = [self._as_sent(grads[member], member, dtype) for member, *_ in self.own_shards]
        del grads
        averages = self.group.averages_safely(dtype)
        if not averages:  # first, as DDP does, so that a 16-bit sum cannot overflow
            wholes = torch_private.foreach_div(wholes, self.group.size)
        counts = [count for *_, count in self.own_shards]
        means = wholes[0].new_empty(sum(counts)).split_with_sizes(counts)
        pending = self.group.reduce_scatter_each(means, wholes, "AVG" if averages else "SUM")
        del wholes
        yield
        pending.wait()
        return [
            (m, start, mean) for (m, start, *_), mean in zip(self.own_shards, means, strict=True)
        ]

    def _as_sent(self, grad: Tensor | None, member: int, dtype: torch.dtype) -> Tensor:
        if grad is None:
            return torch.zeros(
                self.lanes.sizes[member], dtype=dtype, device=self.members[member].device
            )
        return grad if grad.dtype == dtype and grad.is_contiguous() else _dense_copy(grad, dtype)


def _dense_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
