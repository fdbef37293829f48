"""Parameters that travel together, and how large such a bucket is."""

import torch
from torch import Tensor, nn

from shardq8.comm.group import Group, device_of
from shardq8.kernels import packets
from shardq8.optim.placement.lanes import Lanes, OneLane, Transfer
from shardq8.parallel.scheduler import Collectives
from shardq8.parallel.wires.base import Wire
from shardq8.parallel.wires.compressed import CompressedWire, Compression
from shardq8.parallel.wires.direct import DirectWire
from shardq8.parallel.wires.packed import PackedWire

_MIB = 1 << 20
_DDP_BYTES = 25 * _MIB
DIRECT_ELEMENTS = 1 << 14
"""Sending directly pays once the mean message has this many elements."""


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

    @property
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
        if type(self.wires[0]) is PackedWire and not others and first.is_contiguous():
            fills_the_lanes = self.lanes.sizes == [self.lanes.width * self._group.size]
            if self.lanes.owner is not None or (fills_the_lanes and self._is_native):
                return [self._gather_in_place(first.data.view(-1))]
        return [wire.gather() for wire in self.wires]

    def _gather_in_place(self, flat: Tensor) -> Collectives[None]:
        group, width = self._group, self.lanes.width
        if self.lanes.owner is None:
            pending = group.all_gather_into(flat, flat.narrow(0, group.rank * width, width))
        else:
            pending = group.start_broadcast(flat, self.lanes.owner)
        yield
        pending.wait()

    def _connect(self) -> None:
        self.wires = list(map(self._wire, self._transfers)) if self.members else []

    def _wire(self, transfer: Transfer) -> Wire:
        if self._compression:
            common = self._group, self.lanes, transfer, self.members
            return CompressedWire(*common, self._compression)
        messages = sum(patch.rows for patch in transfer.patches)
        has_large_shards = transfer.columns * self._group.size >= messages * DIRECT_ELEMENTS
        is_direct = self._is_on_host and not self._is_native and has_large_shards
        kind = DirectWire if is_direct and not self.is_replicated else PackedWire
        return kind(self._group, self.lanes, transfer, self.members)
