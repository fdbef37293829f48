"""The wire for large tensors on GPUs: NCCL reads each gradient and writes each weight directly."""

import functools
import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.parallel.scheduler import Collectives
from shardq8.parallel.wires.base import Grads, Reduced, Wire, copy_each


@dataclass(eq=False)
class InPlaceWire(Wire):
    """Carries a bucket of `EqualShards`. Each member has a collective, and all share one launch."""

    def __post_init__(self) -> None:
        self._counts = [self.lanes.sizes[member] // self.group.size for member in self.members]
        self._starts = [self.group.rank * count for count in self._counts]

    def gather(self) -> Collectives[None]:
        params = list(self.members.values())
        dtype = functools.reduce(torch.promote_types, {param.dtype for param in params})
        with torch_private.below_autograd():
            wholes = [_dense(param, dtype) for param in params]
            shards = [
                whole.as_strided((count,), (1,), whole.storage_offset() + start)
                for whole, start, count in zip(wholes, self._starts, self._counts, strict=True)
            ]
            pending = self.group.all_gather_each(wholes, shards)
        yield
        pending.wait()
        if any(map(operator.is_not, params, wholes)):
            copy_each(pair for pair in zip(params, wholes, strict=True) if pair[0] is not pair[1])

    def reduce(self, grads: Grads, dtype: torch.dtype) -> Collectives[Reduced]:
        averages = self.group.averages_safely(dtype)
        with torch_private.below_autograd():
            wholes = [self._as_sent(grads[member], member, dtype) for member in self.members]
            if not averages:  # first, as DDP does, so that a 16-bit sum cannot overflow
                wholes = torch_private.foreach_div(wholes, self.group.size)
            means = wholes[0].new_empty(sum(self._counts)).split_with_sizes(self._counts)
            pending = self.group.reduce_scatter_each(means, wholes, "AVG" if averages else "SUM")
        del grads, wholes
        yield
        pending.wait()
        return list(zip(self.members, self._starts, means, strict=True))

    def _as_sent(self, grad: Tensor | None, member: int, dtype: torch.dtype) -> Tensor:
        if grad is None:
            return self.members[member].new_zeros(self.lanes.sizes[member], dtype=dtype)
        return _dense(grad, dtype)


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the tensor itself, or a copy if NCCL cannot take it as it is."""
    if tensor.dtype is dtype and tensor.is_contiguous():
        return tensor
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
