"""DTensors, as FSDP2 and tensor parallelism make them: their shards, and sums over their meshes."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.comm.group import Group
from shardq8.optim import background
from shardq8.optim.placement.base import Owners, Placement
from shardq8.optim.placement.grid import Box

OUR_MESH = ("shardq8_replicas", "shardq8_shards")
"""The dimensions of stage 3's mesh. With one group of ranks it has only the second."""
ROW_SPLIT = "shardq8_row_split"
"""The attribute of that mesh through which its tensors find their job."""


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # it is slow to import
    return module is not None and isinstance(value, module.DTensor)


def is_stage_3(value: Any) -> bool:
    """Whether it is one that we had FSDP2 cut into rows."""
    return is_dtensor(value) and OUR_MESH[1] in (value.device_mesh.mesh_dim_names or ())


def is_on_one_rank(value: Any) -> bool:
    """Whether it is of stage 3 and yet whole, as under `offload="all"` on a single GPU."""
    return is_stage_3(value) and value.device_mesh.size() == 1


def replica_of(rows: Any) -> tuple[int, int]:
    """At stage 3: which of the ranks that hold the same rows this is, and how many they are."""
    mesh = rows.device_mesh
    return (mesh.get_local_rank(0), mesh.size(0)) if mesh.ndim > 1 else (0, 1)


def row_cuts(rows: Any) -> list[int]:
    """At stage 3: the first row of each shard that has any."""
    return list(range(0, len(rows), max(-(-len(rows) // rows.device_mesh.size(-1)), 1)))


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, once no step on the host is using it any more."""
    if not is_dtensor(tensor):
        return tensor
    background.wait_for([shard := torch_private.local_shard(tensor)])
    return shard


def box(param: Tensor) -> Box:
    if not is_dtensor(param):
        return Box.whole(param.shape)
    return Box(torch_private.shard_offsets(param), tuple(local(param).shape))


def _collective_device(dtensor: Any) -> torch.device:
    """Returns the DTensor's device, or if it is offloaded the one on which FSDP2 computes."""
    kind = dtensor.device_mesh.device_type
    return dtensor.device if dtensor.device.type == kind else torch.device(kind)


@dataclass(frozen=True)
class Spread(Owners):
    """The dimensions of a mesh along which a parameter's shards differ."""

    mesh: Any
    dims: tuple[int, ...]
    device: torch.device
    """Where the collectives run."""

    @classmethod
    def of(cls, param: Any) -> "Spread":
        dims = (dim for dim, each in enumerate(param.placements) if not each.is_replicate())
        return cls(
            param.device_mesh,
            () if is_on_one_rank(param) else tuple(dims),
            _collective_device(param),
        )

    def reduce(self, tensor: Tensor, op: str = "SUM") -> Tensor:
        if not self.dims:
            return tensor
        if split := getattr(self.mesh, ROW_SPLIT, None):
            split.announce("a sum over all weights, as in optimizer.grad_norm(),")
        total = tensor.to(self.device)
        for dim in self.dims:
            dist.all_reduce(total, getattr(dist.ReduceOp, op), self.mesh.get_group(dim))
        return total.to(tensor.device)

    def meet(self, call: str, note: str = "") -> list[str]:
        groups = [Group(self.mesh.get_group(dim)) for dim in self.dims]
        return [each for group in groups for each in group.meet(call, note)] or [note]

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """Returns the numbers that the owner of each shard gave."""
        sizes = [self.mesh.size(dim) for dim in self.dims]
        table = torch.zeros(*sizes, len(numbers), dtype=torch.int64, device="cpu")
        own = tuple(self.mesh.get_local_rank(dim) for dim in self.dims)
        table[own] = table.new_tensor(numbers)
        return self.reduce(table).view(math.prod(sizes), len(numbers)).tolist()

    def scatter(self, flat: Tensor) -> Tensor:
        """Turns a flat tensor that every rank holds whole into a DTensor."""
        from torch.distributed.tensor import distribute_tensor, placement_types

        cut, copied = placement_types.Shard(0), placement_types.Replicate()
        places = [cut if dim in self.dims else copied for dim in range(self.mesh.ndim)]
        spread = distribute_tensor(flat.to(self.device), self.mesh, places, src_data_rank=None)
        return spread.to(flat.device)


def shaped_like(param: Tensor, flat: Tensor) -> Tensor:
    """Returns a DTensor placed like the parameter, with a copy of `flat` as this rank's shard."""
    placed = torch.empty_like(param, dtype=flat.dtype)
    local(placed).copy_(flat.view(local(placed).shape))
    return placed


def whole(values: Any) -> Tensor:
    if not is_dtensor(values):
        return values
    return values.to(_collective_device(values)).full_tensor().to(values.device)


def part_for(param: Any, values: Any) -> Tensor:
    """Takes one value per weight, and returns those of this rank's shard."""
    if is_dtensor(values) and all(
        getattr(values, name) == getattr(param, name, None)
        for name in ("shape", "device_mesh", "placements")
    ):
        return local(values)
    return box(param).take(whole(values).reshape(param.shape))


@dataclass(frozen=True)
class LocalShard(Placement):
    """A DTensor's whole local tensor. Whatever made the DTensor gathers the new weights."""

    is_direct = False

    @classmethod
    def of(cls, param: Tensor) -> "LocalShard":
        return cls(0, local(param).numel(), spread := Spread.of(param), spread)

    def local(self, param: Tensor) -> Tensor:
        background.wait_for([shard := torch_private.local_shard(param)])
        return shard

    def origin(self, param: Tensor) -> int:
        return box(param).origin(param.shape)

    def local_grad(self, param: Any, grad: Any) -> Tensor:
        if is_dtensor(grad) and grad.placements != param.placements:
            grad = grad.redistribute(placements=param.placements)  # such as a sum that is still due
        return local(grad).contiguous()

    def check(self, param: Any, label: str) -> None:
        if param.device_mesh.get_coordinate() is None:
            raise ValueError(
                f"This rank is not in the mesh of {label}. Leave it out of the optimizer here."
            )
        if any(placement.is_partial() for placement in param.placements):
            raise ValueError(f"{label} is a partial sum. Redistribute it to Shard or Replicate.")
        if not self.local(param).is_contiguous():
            raise ValueError(f"The local shard of {label} must be contiguous.")
