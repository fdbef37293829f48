"""DTensors, as FSDP2 and tensor parallelism make them: their shards, and sums over their meshes."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardq8 import _torch_private
from shardq8.optim.grid import Box


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # it is slow to import
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    return _torch_private.local_shard(tensor) if is_dtensor(tensor) else tensor


def box(param: Tensor) -> Box:
    if not is_dtensor(param):
        return Box.whole(param.shape)
    return Box(_torch_private.shard_offsets(param), tuple(local(param).shape))


def check(param: Any, label: Callable[[Tensor], str]) -> None:
    if param.device_mesh.get_coordinate() is None:
        raise ValueError(
            f"This rank is not in the mesh of {label(param)}. Leave it out of the optimizer here."
        )
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError(f"{label(param)} is a partial sum. Redistribute it to Shard or Replicate.")


def local_grad(param: Any) -> Tensor:
    grad = param.grad
    if is_dtensor(grad) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)  # such as a sum that is still due
    return local(grad)


def _collective_device(dtensor: Any) -> torch.device:
    """Its own, unless it is offloaded. Then FSDP2 computes on the current one."""
    kind = dtensor.device_mesh.device_type
    return dtensor.device if dtensor.device.type == kind else torch.device(kind)


class Spread(NamedTuple):
    """The dimensions of a mesh along which a parameter's shards differ. A plain one has none."""

    mesh: Any = None
    dims: tuple[int, ...] = ()
    device: torch.device | None = None
    """Where the collectives run."""

    @classmethod
    def of(cls, param: Any) -> "Spread":
        if not is_dtensor(param):
            return cls()
        dims = (dim for dim, each in enumerate(param.placements) if not each.is_replicate())
        return cls(param.device_mesh, tuple(dims), _collective_device(param))

    def reduce(self, tensor: Tensor, op: str = "SUM") -> Tensor:
        """Counts each shard once, however many replicas it has. It may overwrite `tensor`."""
        if not self.dims:
            return tensor
        total = tensor.to(self.device)
        for dim in self.dims:
            dist.all_reduce(total, getattr(dist.ReduceOp, op), self.mesh.get_group(dim))
        return total.to(tensor.device)

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """Each shard's numbers."""
        sizes = [self.mesh.size(dim) for dim in self.dims]
        table = torch.zeros(*sizes, len(numbers), dtype=torch.int64, device="cpu")
        own = tuple(self.mesh.get_local_rank(dim) for dim in self.dims)
        table[own] = table.new_tensor(numbers)
        return self.reduce(table).view(math.prod(sizes), len(numbers)).tolist()

    def scatter(self, flat: Tensor) -> Tensor:
        """A DTensor of what every rank holds whole."""
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        places = [Shard(0) if dim in self.dims else Replicate() for dim in range(self.mesh.ndim)]
        spread = distribute_tensor(flat.to(self.device), self.mesh, places, src_data_rank=None)
        return spread.to(flat.device)


def shaped_like(param: Tensor, flat: Tensor) -> Tensor:
    """A DTensor placed like the parameter, with a copy of `flat` as this rank's shard."""
    placed = torch.empty_like(param, dtype=flat.dtype)
    local(placed).copy_(flat.view(local(placed).shape))
    return placed


def whole(values: Any) -> Tensor:
    if not is_dtensor(values):
        return values
    return values.to(_collective_device(values)).full_tensor().to(values.device)


def part_for(param: Any, values: Any) -> Tensor:
    """Of one value per weight, those of this rank's shard."""
    if is_dtensor(values) and all(
        getattr(values, name) == getattr(param, name, None)
        for name in ("shape", "device_mesh", "placements")
    ):
        return local(values)
    return box(param).take(whole(values).reshape(param.shape))


def _by_spread(params: Sequence[Tensor]) -> dict[Spread, list[int]]:
    indices = defaultdict(list)
    for index, param in enumerate(params):
        indices[Spread.of(param)].append(index)
    return indices


def sum_census_(census: Tensor, params: Sequence[Tensor]) -> None:
    """Each parameter's words are summed over its own shards, and word 0 over all."""
    rows = census[1:].view(len(params), (len(census) - 1) // len(params))
    for spread, indices in _by_spread(params).items():
        if spread.dims:
            # Views, since indexing by a list would upload it, and wait for the device.
            parts = [census[:1], *(rows[index] for index in indices)]
            total = spread.reduce(torch.cat(parts))
            _torch_private.foreach_copy_(parts, total.split([len(part) for part in parts]))


def grad_norm(params: Sequence[Tensor], order: float) -> Tensor:
    """A plain tensor. Unlike torch's norm, it takes parameters on several meshes or on none."""
    if not order > 0:
        raise ValueError(f"norm_type must be positive for DTensor gradients, not {order}.")
    params = [param for param in params if param.grad is not None]
    parts = []
    for spread, indices in _by_spread(params).items():
        grads = [local_grad(params[index]) for index in indices]
        filled = [grad for grad in grads if grad.numel()] or [grads[0].new_zeros(1)]
        norms = _torch_private.norms(filled, order).double()
        if order == math.inf:
            # A maximum over ranks may drop a NaN, so it travels as a flag.
            both = torch.stack([norms.max(), norms.isnan().any().double()])
            largest, has_nan = spread.reduce(both, "MAX")
            parts.append(largest.where(has_nan == 0, math.nan))
        else:
            parts.append(spread.reduce(norms.pow(order).sum()) ** (1 / order))
    together = torch.stack([part.to(parts[0].device) for part in parts])
    return torch.linalg.vector_norm(together, order).float()
