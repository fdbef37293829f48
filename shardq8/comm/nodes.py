"""Finds which ranks share a node, and carries one copy of each lane between a node and its owner.

Each node divides a group's lanes evenly among its own ranks, which are then their *relays*. So
every lane has one relay in every node, whatever the nodes' sizes and the order of their ranks.
"""

import contextlib
import os
import socket
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from shardq8.comm import hybrid
from shardq8.comm.group import Group, Pending


def numbers_of(world: Group) -> list[int]:
    """Returns the number of each rank's node. Call it on every rank."""
    numbers: dict[tuple[str | None, ...], int] = {}
    return [numbers.setdefault(node, len(numbers)) for node in world.everyones(_own_node())]


def _own_node() -> tuple[str | None, ...]:
    """A machine is known as NCCL knows it, and each launcher on it counts as a node."""
    boot = None  # containers on different machines may have the same host name
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname(), boot, os.environ.get("GROUP_RANK", os.environ.get("NODE_RANK"))


@dataclass(frozen=True)
class Relays:
    """The relays of a group that spans nodes, as one of its ranks sees them."""

    group: Group
    node: Group
    """The ranks of `group` that are in this rank's node."""
    by_node: Sequence[Sequence[int]]
    """Each node's ranks, as `group` numbers them, in the order of that node's own group."""

    @property
    def node_number(self) -> int:
        return next(at for at, ranks in enumerate(self.by_node) if self.group.rank in ranks)

    @property
    def lanes_each(self) -> int:
        """How many lanes each rank of this node has room for. The last ones may be padding."""
        return -(-self.group.size // self.node.size)

    @property
    def relayed(self) -> range:
        """The lanes for which this rank is its node's relay."""
        first = self.node.rank * self.lanes_each
        return range(self.group.size)[first : first + self.lanes_each]

    @property
    def own_relays(self) -> list[int]:
        """The rank in each node that is the relay of this rank's lane, in ascending order."""
        rank, size = self.group.rank, self.group.size
        return sorted(ranks[rank // -(-size // len(ranks))] for ranks in self.by_node)

    def to_owners(self, relayed: Tensor, from_each_node: Tensor) -> Pending:
        """Sends the lanes that this rank relays, and receives its own. Each is a row of bytes."""
        return self._exchange(relayed, self.relayed, from_each_node, self.own_relays)

    def from_owners(self, for_each_node: Tensor, relayed: Tensor) -> Pending:
        """Sends this rank's lane, and receives those that it relays. Each is a row of bytes."""
        return self._exchange(for_each_node, self.own_relays, relayed, self.relayed)

    def _exchange(
        self, sent: Tensor, receivers: Collection[int], received: Tensor, senders: Collection[int]
    ) -> Pending:
        group = self.group
        if sent.is_cpu and not group.reduces_natively(sent.device):
            # gloo's all-to-all would run each link one way at a time.
            sends = dict(zip(receivers, sent, strict=True))
            receives = dict(zip(senders, received, strict=True))
            if group.rank in sends:
                receives.pop(group.rank).copy_(sends.pop(group.rank))
            return Pending(group.exchange(_messages(sends), _messages(receives)).works, received)
        work = dist.all_to_all_single(
            received.view(-1),
            sent.view(-1),
            output_split_sizes=self._splits(senders, received.shape[1]),
            input_split_sizes=self._splits(receivers, sent.shape[1]),
            group=group.handle,
            async_op=True,
        )
        return Pending([work], received, sent)

    def _splits(self, peers: Iterable[int], lane_bytes: int) -> list[int]:
        splits = [0] * self.group.size
        for peer in peers:
            splits[peer] = lane_bytes
        return splits


def spans_nodes(partition: hybrid.Partition, numbers: Sequence[int]) -> bool:
    """Whether any group of the partition has ranks in more than one node."""
    return any(len(_by_node(ranks, numbers)) > 1 for ranks in partition)


def relays_for(
    group: Group, world: Group, partition: hybrid.Partition, numbers: Sequence[int]
) -> Relays | None:
    """Returns the relays of `group`, which is this rank's in the partition. Call it on every rank.

    It returns None if each group has one node, or one rank in each. All groups get the same kind
    of answer, so that all ranks issue their collectives in one order.
    """
    if not any(1 < len(_by_node(ranks, numbers)) < len(ranks) for ranks in partition):
        return None
    node = hybrid.own_group(world, [n for ranks in partition for n in _by_node(ranks, numbers)])
    number_of = dict(zip(hybrid.global_ranks(world), numbers, strict=True))
    members = hybrid.global_ranks(group)
    # torch orders a new group by global rank, which a user's own group need not follow.
    in_order = sorted(range(group.size), key=members.__getitem__)
    return Relays(group, node, _by_node(in_order, [number_of[each] for each in members]))


def _by_node(ranks: Iterable[int], numbers: Sequence[int]) -> list[list[int]]:
    nodes = defaultdict(list)
    for rank in ranks:
        nodes[numbers[rank]].append(rank)
    return list(nodes.values())


def _messages(by_peer: Mapping[int, Tensor]) -> list[tuple[Tensor, int]]:
    return [(tensor, peer) for peer, tensor in by_peer.items()]
