"""The ways by which packets go to the owners of their lanes, and come back to all ranks."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from shardq8 import kernels
from shardq8.comm.group import Group, Pending
from shardq8.comm.nodes import Relays
from shardq8.kernels import packets
from shardq8.kernels.packets import Call, Pass, Segment
from shardq8.parallel.scheduler import Collectives
from shardq8.parallel.wires.base import copy_each


class Route:
    """Each rank sends its packets straight to each other one, which suits links of one speed."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def empty_lanes(self, columns: int, device: torch.device) -> Tensor:
        """Returns room for packets, with a row for each lane. `share` takes such a tensor."""
        return _empty_lanes(self.group.size, columns, device)

    def mean(
        self, segments: list[Segment], columns: int, dtype: torch.dtype, device: torch.device
    ) -> Collectives[Tensor]:
        """Returns this rank's lane of the ranks' mean. It empties `segments`, to free them."""
        group, sent = self.group, self.empty_lanes(columns, device).view(-1)
        launch(dtype, Call(Pass.ENCODE, segments, sent, _phase(group.rank, group.size)))
        segments.clear()
        pending = group.all_to_all(sent, duplex=True)
        yield
        return mean_of(pending.wait(), group.size, dtype)

    def share(self, lanes: Tensor) -> Collectives[Tensor]:
        """Returns every rank's lane, flat, given a tensor in which this rank has filled its own."""
        pending = self.group.all_gather_into(lanes.view(-1), lanes[self.group.rank], duplex=True)
        yield
        return pending.wait()

    def keep_in_step(self) -> Collectives[None]:
        """Yields as often as `mean` and `share` do, for a group that has nothing to send."""
        yield from (None, None)


class RouteThroughNodes(Route):
    """Each node sums its gradients first, so that one copy in 8 bits leaves it. One comes back.

    Either way there are two hops. On a GPU, a stream of this route's own waits between them, so
    both are issued at once and the caller's stream goes on. Over gloo, the host has to wait.
    """

    def __init__(self, relays: Relays, shares_at_once: bool) -> None:
        """With `shares_at_once`, `share` issues nothing after its first yield, even over gloo."""
        super().__init__(relays.group)
        self._relays, device = relays, self.group.accelerator
        waits_on_host = device.type == "cpu" or not self.group.reduces_natively(device)
        # Its priority keeps the network from waiting for the backward pass's kernels.
        self._stream = None if waits_on_host else torch.Stream(device, priority=-1)
        self._is_ring = shares_at_once and waits_on_host

    def empty_lanes(self, columns: int, device: torch.device) -> Tensor:
        return _empty_lanes(self._relays.lanes_each * self._relays.node.size, columns, device)

    def mean(
        self, segments: list[Segment], columns: int, dtype: torch.dtype, device: torch.device
    ) -> Collectives[Tensor]:
        relays, node, nodes = self._relays, self._relays.node, len(self._relays.by_node)
        plain = torch.empty(relays.lanes_each * node.size * columns, dtype=dtype, device=device)
        _pack(segments, plain)
        # Only float16 has so little range that a node's sum could overflow.
        divisor = max(map(len, relays.by_node)) if dtype == torch.float16 else 1
        if divisor > 1:
            plain.div_(divisor)
        segments[:] = _within(segments, relays.relayed, columns)
        sent = _empty_lanes(len(relays.relayed), columns, device)
        received = _empty_lanes(nodes, columns, device)
        summing = node.reduce_scatter(plain) if node.size > 1 else Pending([], plain)
        with self._beside_the_caller():
            sums = summing.wait()
            if relayed := [segment._replace(values=sums) for segment in segments]:
                phase = _phase(relays.node_number, nodes)
                launch(dtype, Call(Pass.ENCODE, relayed, sent.view(-1), phase))
            pending = relays.to_owners(sent, received)
        yield from self._finish(pending)
        mean, factor = mean_of(received.view(-1), nodes, dtype), nodes * divisor / self.group.size
        return mean if factor == 1 else mean.mul_(factor)

    def share(self, lanes: Tensor) -> Collectives[Tensor]:
        relays, node = self._relays, self._relays.node
        own, whole = lanes[self.group.rank], lanes[: self.group.size].view(-1)
        if self._is_ring:
            # A ring of consecutive ranks also enters each node once, with its own lanes too.
            yield from self._finish(self.group.all_gather_into(whole, own))
            return whole
        copies = own.repeat(len(relays.by_node), 1)
        pending = relays.from_owners(copies, lanes[relays.relayed.start : relays.relayed.stop])
        if self._stream is None:
            yield
        if node.size > 1:
            with self._beside_the_caller():
                pending.wait()
                relayed = lanes.view(node.size, -1)[node.rank]
                pending = node.all_gather_into(lanes.view(-1), relayed, duplex=True)
        yield from self._finish(pending)
        return whole

    def keep_in_step(self) -> Collectives[None]:
        yield from super().keep_in_step()
        if self._stream is None and not self._is_ring:
            yield

    @contextlib.contextmanager
    def _beside_the_caller(self) -> Iterator[None]:
        """What is used inside is allocated outside, and stays in a local until `_finish` ends."""
        if stream := self._stream:
            stream.wait_stream(torch.accelerator.current_stream(stream.device_index))
        with stream or contextlib.nullcontext():
            yield

    def _finish(self, pending: Pending) -> Collectives[None]:
        try:
            yield
        except GeneratorExit:
            if self._stream:  # or the caller's stream could reuse the buffers too soon
                pending.wait()
            raise
        pending.wait()


def launch(dtype: torch.dtype, call: Call) -> None:
    """Runs one pass of the packets' kernel on the current stream."""
    kernels.kernel_for("auto", packets.Coder(dtype), call.packets.device)(call)


def mean_of(received: Tensor, senders: int, dtype: torch.dtype) -> Tensor:
    """Decodes the packets of so many senders, which lie one's after another's, to their mean."""
    count = len(received) // senders // packets.BYTES * packets.VALUES
    mean = received.new_empty(count, dtype=dtype)
    launch(dtype, Call(Pass.MEAN, [Segment(mean, 0, count, 0)], received, sources=senders))
    return mean


def _phase(sender: int, senders: int) -> int:
    """Spreads the senders' dithers evenly, so that the errors of like gradients cancel."""
    return (sender << 32) // senders


def _empty_lanes(count: int, columns: int, device: torch.device) -> Tensor:
    return packets.empty(count * columns, device).view(
        count, columns // packets.VALUES * packets.BYTES
    )


def _pack(segments: list[Segment], plain: Tensor) -> None:
    """Copies each segment to its place. The padding between them is summed, but never encoded."""
    pairs = []
    for values, start, count, place, *_ in segments:
        if values is None:
            plain[place : place + count].zero_()
        else:
            pairs.append((plain[place : place + count], values.view(-1)[start : start + count]))
    copy_each(pairs)


def _within(segments: list[Segment], lanes: range, columns: int) -> list[Segment]:
    """Cuts the segments to these lanes, and points them into a tensor that holds only those."""
    left, right, cut = lanes.start * columns, lanes.stop * columns, []
    for _, start, count, place, step, origin in segments:
        first, stop = max(place, left), min(place + count, right)
        if first < stop:
            at = first - left  # the origin makes up for it, so the dither follows the same index
            cut.append(Segment(None, at, stop - first, at, step, origin + start + left - place))
    return cut
