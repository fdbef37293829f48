"""`compress`: gradients go to their owners in 8 bits, and the changes of the weights come back."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardq8 import _rowmajor
from shardq8.comm import connections, hybrid, nodes
from shardq8.comm.group import Group
from shardq8.config import Config
from shardq8.kernels import packets
from shardq8.kernels.packets import Call, Pass, Segment
from shardq8.parallel.scheduler import Collectives
from shardq8.parallel.wires.base import Grads, Reduced, Wire, copy_each
from shardq8.parallel.wires.routes import Route, RouteThroughNodes, launch, mean_of

StepCount = Callable[[Tensor], Tensor | None]
"""Returns a parameter's step count, on its device. The dither follows it, so resumes are exact."""

_SECOND_PHASE = 0x9B05688C  # for what is encoded after the gradients, in the same step


@dataclass(frozen=True)
class Compression:
    """What the ranks of one group need to send each other packets."""

    route: Route
    step_count: StepCount


def set_up(
    module: nn.Module, config: Config, groups: hybrid.Groups, step_count: StepCount
) -> tuple[Compression | None, Compression | None]:
    """Returns the shard group's compression and the replicas', or None. Call it on every rank."""
    world, shard_group, replicas = groups
    if not config.compress:
        return None, None
    numbers = nodes.numbers_of(world)
    shard_groups, replica_groups = hybrid.grid(world.size, shard_group.size)

    def over(group: Group, partition: hybrid.Partition, overlaps_step: bool) -> Compression:
        connections.open_pairs(group)
        if (relays := nodes.relays_for(group, world, partition, numbers)) is None:
            return Compression(Route(group), step_count)
        connections.open_for(module, [relays.node])
        return Compression(RouteThroughNodes(relays, overlaps_step), step_count)

    # Each coding adds error, so groups that stay within their nodes leave it to the replicas.
    # All groups choose alike, or their weights would differ.
    within = between = None
    if replicas.size == 1 or nodes.spans_nodes(shard_groups, numbers):
        within = over(shard_group, shard_groups, config.overlap_step)
    if replicas.size > 1:
        between = over(replicas, replica_groups, overlaps_step=False)
    return within, between


@dataclass(eq=False)
class CompressedWire(Wire):
    compression: Compression
    _before: Tensor | None = None
    """This rank's columns as they were before the update."""
    _steps: dict[int, Tensor] | None = None
    """Copies of the step counts, if the state may be loaded or cleared before `gather` has run."""

    def reduce(self, grads: Grads, dtype: torch.dtype) -> Collectives[Reduced]:
        route = self.compression.route
        segments = self._all_segments(_dense(grads, dtype), self._steps_of(self.members))
        del grads
        lane = yield from route.mean(segments, self.transfer.columns, dtype, self._device)
        return [(m, start, lane[at : at + count]) for m, start, at, count in self.own_shards]

    def before_update(self) -> None:
        self._before = torch.empty(self.transfer.columns, dtype=self._dtype, device=self._device)
        copy_each(
            pair
            for member, start, column, count in self.own_shards
            for pair in _rowmajor.pair_with(
                self._before[column : column + count], self.members[member].data, start
            )
        )

    def before_side_stream(self) -> None:
        steps = self._steps_of(m for m, *_ in self.own_shards)
        copies = torch.stack(list(steps.values())) if steps else ()
        self._steps = dict(zip(steps, copies, strict=True))

    def gather(self) -> Collectives[None]:
        """The owner takes its update back, and then adds the coded one as every rank does."""
        before, steps, self._before, self._steps = self._before, self._steps, None, None
        assert before is not None
        if steps is None:
            steps = self._steps_of(m for m, *_ in self.own_shards)
        else:
            _keep_for_this_stream(before, *steps.values())
        changes = self.compression.route.empty_lanes(self.transfer.columns, self._device)
        own = changes[self.group.rank]
        weights = _dense({m: self.members[m] for m, *_ in self.own_shards}, self._dtype)
        segments = [
            Segment(weights[m], start, count, column, steps.get(m))
            for m, start, column, count in self.own_shards
        ]
        launch(self._dtype, Call(Pass.ENCODE_CHANGE, segments, own, _SECOND_PHASE, before=before))
        self._put_back(weights)
        del before, steps, weights, segments
        changes = yield from self.compression.route.share(changes)
        weights = _dense(self.members, self._dtype)
        launch(self._dtype, Call(Pass.ADD, self._all_segments(weights, {}), changes))
        self._put_back(weights)

    @property
    def _device(self) -> torch.device:
        return next(iter(self.members.values())).device

    @property
    def _dtype(self) -> torch.dtype:
        return functools.reduce(torch.promote_types, {p.dtype for p in self.members.values()})

    @functools.cached_property
    def _places(self) -> list[tuple[int, int, int, int]]:
        """Each entry is a member, a first element, a count, and their place in the packets."""
        lanes, columns = self.lanes, self.transfer.columns
        if columns == lanes.width:
            return [(m, 0, lanes.sizes[m], lanes.offsets[m]) for m in self.members]
        return [
            (member, start + row * lanes.width, length, (rank + row) * columns + column)
            for member, start, length, rank, rows, column in self.transfer.patches
            for row in range(rows if member in self.members else 0)
        ]

    def _steps_of(self, members: Iterable[int]) -> dict[int, Tensor]:
        counts = ((m, self.compression.step_count(self.members[m])) for m in members)
        return {member: count for member, count in counts if count is not None}

    def _all_segments(self, tensors: Grads, steps: Mapping[int, Tensor]) -> list[Segment]:
        return [
            Segment(tensors[m], start, count, at, steps.get(m))
            for m, start, count, at in self._places
        ]

    def _put_back(self, weights: Grads) -> None:
        pairs = ((self.members[member], values) for member, values in weights.items())
        copy_each((p, values) for p, values in pairs if values is not None and values is not p)


def mean_of_replicas(
    compression: Compression, grads: list[Tensor], origins: Sequence[tuple[Tensor, int]]
) -> Collectives[list[Tensor]]:
    """Returns the replicas' mean of each gradient, sent in 8 bits. It empties `grads`.

    `origins` has each gradient's parameter and first index. Every replica decodes the same bytes
    at the end, so their states stay identical.
    """
    route = compression.route
    if not grads:
        yield from route.keep_in_step()
        return []
    dtype, device, segments, end = grads[0].dtype, grads[0].device, [], 0
    for grad, (param, origin) in zip(grads, origins, strict=True):
        segments.append(Segment(grad, 0, len(grad), end, compression.step_count(param), origin))
        end += len(grad) + -len(grad) % packets.VALUES
    places = [slice(segment.place, segment.place + segment.count) for segment in segments]
    rank, step = route.group.rank, segments[0].step
    columns = -(-end // (route.group.size * packets.VALUES)) * packets.VALUES
    del grad
    grads.clear()
    mean = yield from route.mean(segments, columns, dtype, device)
    lanes = route.empty_lanes(columns, device)
    segment = Segment(mean, 0, columns, 0, step, rank * columns)
    launch(dtype, Call(Pass.ENCODE, [segment], lanes[rank], _SECOND_PHASE))
    del mean, segment
    means = mean_of((yield from route.share(lanes)), 1, dtype)
    return [means[place] for place in places]


def _dense(tensors: Mapping[int, Tensor | None], dtype: torch.dtype) -> Grads:
    """Returns the tensors, with a dense copy of each that a kernel cannot take as it is."""
    copies = {
        member: torch.empty(each.shape, dtype=dtype, device=each.device)
        for member, each in tensors.items()
        if each is not None and not (each.dtype == dtype and each.is_contiguous())
    }
    copy_each((copy, tensors[member]) for member, copy in copies.items())  # type: ignore[misc]
    return {**tensors, **copies}


def _keep_for_this_stream(*tensors: Tensor) -> None:
    """Stops the stream that made these tensors from reusing them while the current one reads."""
    stream = torch.accelerator.current_stream(tensors[0].device)
    for tensor in tensors:
        tensor.record_stream(stream)
