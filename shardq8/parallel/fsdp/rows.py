"""Stage 3 divides a tensor among the ranks so that each holds some consecutive rows."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from shardq8._compat import fsdp_private
from shardq8.comm.hybrid import Groups
from shardq8.errors import LoneCallError
from shardq8.optim.placement import dtensor
from shardq8.parallel.fsdp.itinerary import ALLOW_DIFFERENCES, Event, Itinerary, Kind
from shardq8.parallel.fsdp.offload import Bus, empty_rows


class RowSplit:
    """Describes the ranks over which one model is sharded. Its tensors find it on their mesh."""

    def __init__(self, groups: Groups, device: torch.device, offloaded_bytes: int) -> None:
        self.world, self.shard_group, self.device = groups.world, groups.shard_group, device
        self._gpu = None if device.type == "cpu" else torch.accelerator.current_device_index()
        self.itinerary = Itinerary.of(groups.world)
        self.mesh = _mesh(groups, device)
        setattr(self.mesh, dtensor.ROW_SPLIT, self)
        streams = fsdp_private.Streams(self.mesh) if groups.world.size > 1 else None
        self.streams: Any = streams or fsdp_private.NoStreams()
        self.bus = Bus(device, streams, offloaded_bytes) if offloaded_bytes else None
        """With `offload="all"` the rows live on the host, and this copies them to the GPU."""
        self.placements = (Replicate(), Shard(0))[-self.mesh.ndim :]
        self.ranks_may_differ = False
        """If the ranks may run different layers, they must meet before every collective."""
        self.steps = 0
        """This counts the optimizers' steps, whose kernels change rows without telling torch."""
        self.may_be_written = True
        """It is true if rows may have changed since the stream that gathers them last waited."""

    @staticmethod
    def of(sharded: Any) -> "RowSplit":
        return getattr(fsdp_private.mesh_of(sharded), dtensor.ROW_SPLIT)

    def current_stream(self) -> torch.Stream | None:
        return None if self._gpu is None else fsdp_private.current_stream(self._gpu)

    def wait_for_copies(self) -> None:
        """Call this before the host uses rows or gradients that may be offloaded."""
        if self.bus is not None:
            self.bus.wait()

    def pinned(self, rows: Tensor, shape: torch.Size) -> Tensor:
        """Returns a copy of a weight's rows on the host, with the padding that `padded` gives."""
        assert self.bus is not None
        return empty_rows(self.bus, rows, self._most_rows(shape)).copy_(rows)

    def divides_like(self, other: "RowSplit") -> bool:
        return self is other or self.mesh.mesh.equal(other.mesh.mesh)

    def announce(self, description: str) -> None:
        """Call this before a collective that another rank can join only by making the same call."""
        self.announce_event(Event(Kind.OTHER, description))

    def announce_event(self, event: Event) -> None:
        if self.ranks_may_differ:
            self.itinerary.expect_nothing()
        try:
            self.itinerary.announce(event)
        except LoneCallError as error:
            if self.ranks_may_differ:
                error.way_out = error.way_out.removesuffix(ALLOW_DIFFERENCES)
            raise

    def _most_rows(self, shape: torch.Size) -> int:
        return -(-shape[0] // self.shard_group.size)

    def holders(self, shape: torch.Size) -> int:
        """Returns how many ranks have any rows. They are the first ones."""
        return -(-shape[0] // self._most_rows(shape))

    def own_range(self, shape: torch.Size) -> range:
        """Returns the numbers of the rows that this rank holds of a tensor with this shape."""
        count, rank = self._most_rows(shape), self.shard_group.rank
        return range(shape[0])[rank * count : (rank + 1) * count]

    def own_rows(self, whole: Tensor) -> Tensor:
        own = self.own_range(whole.shape)
        return whole[own.start : own.stop]

    def new_rows(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Returns memory for this rank's rows of a weight, with the padding that `padded` gives."""
        count, most = len(self.own_range(shape)), self._most_rows(shape)
        if self.bus is not None:
            outline = torch.empty(count, *shape[1:], dtype=dtype, device="meta")
            return empty_rows(self.bus, outline, most)
        memory = torch.empty(most, *shape[1:], dtype=dtype, device=self.device)
        if count == most:
            return memory
        memory[count:] = 0
        return memory[:count].detach()

    def padded(self, rows: Tensor, shape: torch.Size, device: torch.device, copy: bool) -> Tensor:
        """Returns the rows at the start of memory that is as long as the largest rank's."""
        full = (self._most_rows(shape), *shape[1:])
        needed = (rows.storage_offset() + math.prod(full)) * rows.itemsize
        is_fit = rows.is_contiguous() and rows.device == device and not rows.is_inference()
        if is_fit and not copy and rows.untyped_storage().nbytes() >= needed:
            return rows
        return torch.zeros(full, dtype=rows.dtype, device=device)[: len(rows)].copy_(rows).detach()

    def all_gather(self, own: Tensor) -> Tensor:
        """Returns a stack of every rank's tensor. The caller announces the collective first."""
        if self.shard_group.size == 1:
            return own[None].clone()
        sent = own.to(self.device).contiguous().view(-1).view(torch.uint8)
        stacked = torch.empty(
            self.shard_group.size, *own.shape, dtype=own.dtype, device=self.device
        )
        self.shard_group.all_gather_into(stacked.view(-1).view(torch.uint8), sent).wait()
        return stacked.to(own.device)

    def whole(self, rows: Tensor, shape: torch.Size) -> Tensor:
        """Returns a new tensor with the rows of all ranks. The caller announces it first."""
        full = (self._most_rows(shape), *shape[1:])
        if len(rows) < full[0]:
            rows = self.padded(rows, shape, rows.device, copy=True).as_strided(
                (math.prod(full),), (1,)
            )
        whole = self.all_gather(rows.reshape(full)).flatten(0, 1)
        return whole.detach() if len(whole) == shape[0] else whole[: shape[0]].clone()


def _mesh(groups: Groups, device: torch.device) -> Any:
    if groups.world.size == 1:
        return fsdp_private.mesh_of_one(device.type, dtensor.OUR_MESH[1])
    world, shard_group, replicas = (each.handle or dist.group.WORLD for each in groups)
    assert world is not None
    if groups.replicas.size == 1:
        return DeviceMesh.from_group(world, device.type, mesh_dim_names=dtensor.OUR_MESH[1:])
    ranks = torch.tensor(dist.get_process_group_ranks(world), device="cpu")
    grid, both = ranks.view(-1, groups.shard_group.size), [replicas, shard_group]
    return DeviceMesh.from_group(both, device.type, grid, mesh_dim_names=dtensor.OUR_MESH)  # type: ignore[arg-type]
