"""Parameters that travel together, and how large such a bucket is."""

import functools

import torch
from torch import Tensor, nn

from shardq8.comm.group import Group, device_of
from shardq8.kernels import packets
from shardq8.optim.placement.lanes import EqualShards, Lanes, OneLane, Transfer
from shardq8.parallel.scheduler import Collectives
from shardq8.parallel.wires.base import Wire
from shardq8.parallel.wires.compressed import CompressedWire, Compression
from shardq8.parallel.wires.direct import DirectWire
from shardq8.parallel.wires.in_place import InPlaceWire
from shardq8.parallel.wires.packed import PackedWire

_MIB = 1 << 20
_DDP_BYTES = 25 * _MIB
DIRECT_ELEMENTS = 1 << 14
"""Sending directly pays once the mean message has this many elements."""
IN_PLACE_ELEMENTS = 1 << 17
"""A collective for one parameter alone pays once each rank's shard has this many elements."""


def default_bytes(module: nn.Module, group: Group) -> int:
    """Chooses the size of a bucket, on every rank. On a GPU, each collective costs host time."""
    device = device_of(module)
    if device is None or device.type != "cuda":
        return _DDP_BYTES
    trainable = [param for param in module.parameters() if param.requires_grad]
    model = sum(param.nbytes for param in trainable or module.parameters())
    card = torch.cuda.get_device_properties(device).total_memory
    agreed = torch.full((), bytes_on_gpu(model, card), device=group.device)
    group.all_reduce(agreed, "MIN")  # the cards may differ
    return int(agreed)


def bytes_on_gpu(model: int, card: int) -> int:
    """Returns a bucket's bytes, given those of the trainable weights and of the card."""
    # A small model gets four buckets, so that three overlap its backward pass. A large one gets
    # about thirty, so that the two in flight take little memory.
    return min(max(min(model // 4, _DDP_BYTES), model // 30, _MIB), card // 128)


def travels_in_place(param: Tensor, group: Group, block: int) -> bool:
    """Whether a parameter should be in a bucket of `EqualShards`."""
    count, rest = divmod(param.numel(), group.size)
    is_even = count >= IN_PLACE_ELEMENTS and not (rest or count % block)
    # Convolutions are often channels_last, and strides may differ between ranks.
    is_suited = is_even and param.dim() < 4
    return (
        is_suited and group.size > 1 and not param.is_cpu and group.reduces_natively(param.device)
    )


class Bucket:
    def __init__(
        self,
        number: int,
        members: dict[int, Tensor],
        lanes: Lanes,
        capacity: int,
        group: Group,
        compression: Compression | None,
    ) -> None:
        """With `compression`, it travels compressed if it can."""
        self.number, self.members, self.lanes = number, members, lanes
        self._capacity, self._group = capacity, group
        device = next((param.device for param in members.values()), torch.device("cpu"))
        self._is_native, self._is_on_host = group.reduces_natively(device), device.type == "cpu"
        self.most_in_flight = 1 if self._is_on_host and not compression else 2
        """A second collective keeps the network busy while the first is unpacked or decoded."""
        self._compression = compression if self.is_compressible and group.size > 1 else None
        multiple = packets.VALUES if self._compression else 1
        # The slack is for padding, which must not split a full bucket in two.
        self._transfers = lanes.transfers(capacity + capacity // 4, multiple)
        self._connect()

    @functools.cached_property
    def is_replicated(self) -> bool:
        """Whether every rank gets its whole gradients, as under DDP."""
        return isinstance(self.lanes, OneLane) and self.lanes.owner is None

    @property
    def is_compressible(self) -> bool:
        """Small tensors are not worth it, and Muon would amplify the error."""
        return not isinstance(self.lanes, OneLane) and self.lanes.block % packets.VALUES == 0

    def over(self, group: Group, compression: Compression | None) -> "Bucket":
        members = dict(self.members)
        return Bucket(self.number, members, self.lanes, self._capacity, group, compression)

    def remove(self, member: int) -> None:
        """Leaves the member's place empty, so that the others keep their owners."""
        del self.members[member]
        self._connect()

    def before_update(self) -> None:
        for wire in self.wires:
            wire.before_update()

    def gathers(self) -> list[Collectives[None]]:
        """Returns what brings the owners' new weights to every rank. None of it has started."""
        if self._group.size == 1 or not self.wires:
            return []
        first, *others = self.members.values()
        if self.lanes.owner is not None and not others and first.is_contiguous():
            return [self._broadcast_in_place(first.data.view(-1), self.lanes.owner)]
        return [wire.gather() for wire in self.wires]

    def _broadcast_in_place(self, flat: Tensor, owner: int) -> Collectives[None]:
        pending = self._group.start_broadcast(flat, owner)
        yield
        pending.wait()

    def _connect(self) -> None:
        self.wires = list(map(self._wire, self._transfers)) if self.members else []

    def _wire(self, transfer: Transfer) -> Wire:
        if isinstance(self.lanes, EqualShards):
            return InPlaceWire(self._group, self.lanes, transfer, self.members)
        if self._compression:
            common = self._group, self.lanes, transfer, self.members
            return CompressedWire(*common, self._compression)
        messages = sum(patch.rows for patch in transfer.patches)
        has_large_shards = transfer.columns * self._group.size >= messages * DIRECT_ELEMENTS
        is_direct = self._is_on_host and not self._is_native and has_large_shards
        kind = DirectWire if is_direct and not self.is_replicated else PackedWire
        return kind(self._group, self.lanes, transfer, self.members)
