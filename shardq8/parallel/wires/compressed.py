"""`compress`: gradients go to their owners in 8 bits, and the changes of the weights come back."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardq8 import _rowmajor, kernels
from shardq8.comm import connections
from shardq8.comm.group import Group
from shardq8.comm.hybrid import Groups
from shardq8.config import Config
from shardq8.kernels import packets
from shardq8.kernels.packets import Call, Pass, Segment
from shardq8.parallel.scheduler import Collectives
from shardq8.parallel.wires.base import Grads, Reduced, Wire, copy_each

StepCount = Callable[[Tensor], Tensor | None]
"""Returns a parameter's step count, on its device. The dither follows it, so resumes are exact."""

_SECOND_PHASE = 0x9B05688C  # for what is encoded after the gradients, in the same step


@dataclass(frozen=True)
class Compression:
    """What the ranks of one group need to send each other packets."""

    group: Group
    step_count: StepCount


def set_up(
    module: nn.Module, config: Config, groups: Groups, step_count: StepCount
) -> tuple[Compression | None, Compression | None]:
    """Returns the shard group's compression and the replicas', or None. Call it on every rank."""
    if not config.compress:
        return None, None
    if groups.replicas.size > 1:
        connections.open_pairs(groups.replicas)
        return None, Compression(groups.replicas, step_count)
    connections.open_pairs(groups.shard_group)
    return Compression(groups.shard_group, step_count), None


@dataclass(eq=False)
class CompressedWire(Wire):
    compression: Compression
    _before: Tensor | None = None
    """This rank's columns as they were before the update."""

    def reduce(self, grads: Grads, dtype: torch.dtype) -> Collectives[Reduced]:
        group, columns = self.group, self.transfer.columns
        sent = packets.empty(group.size * columns, self._device)
        segments = self._all_segments(_dense(grads, dtype))
        _launch(dtype, Call(Pass.ENCODE, segments, sent, _phase_of(group)))
        pending = group.all_to_all(sent, duplex=True)
        del grads, segments
        yield
        lane = _mean_of(pending.wait(), group.size, dtype)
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

    def gather(self) -> Collectives[None]:
        """The owner takes its update back, and then adds the coded one as every rank does."""
        before, self._before = self._before, None
        changes = packets.empty(self.group.size * self.transfer.columns, self._device)
        own = changes.view(self.group.size, -1)[self.group.rank]
        weights = _dense({m: self.members[m] for m, *_ in self.own_shards}, self._dtype)
        segments = [
            Segment(weights[m], start, count, column, self.compression.step_count(self.members[m]))
            for m, start, column, count in self.own_shards
        ]
        _launch(self._dtype, Call(Pass.ENCODE_CHANGE, segments, own, _SECOND_PHASE, before=before))
        self._put_back(weights)
        pending = self.group.all_gather_into(changes, own, duplex=True)
        del before, weights, segments
        yield
        pending.wait()
        weights = _dense(self.members, self._dtype)
        _launch(self._dtype, Call(Pass.ADD, self._all_segments(weights), changes))
        self._put_back(weights)

    @property
    def _device(self) -> torch.device:
        return next(iter(self.members.values())).device

    @property
    def _dtype(self) -> torch.dtype:
        return functools.reduce(torch.promote_types, {p.dtype for p in self.members.values()})

    @functools.cached_property
    def _places(self) -> list[tuple[int, int, int, int]]:
        """A member, an element of it, how many from there on, and their place in the buffer."""
        lanes, columns = self.lanes, self.transfer.columns
        if columns == lanes.width:
            return [(m, 0, lanes.sizes[m], lanes.offsets[m]) for m in self.members]
        return [
            (member, start + row * lanes.width, length, (rank + row) * columns + column)
            for member, start, length, rank, rows, column in self.transfer.patches
            for row in range(rows if member in self.members else 0)
        ]

    def _all_segments(self, tensors: Grads) -> list[Segment]:
        steps = {
            member: self.compression.step_count(param) for member, param in self.members.items()
        }
        return [
            Segment(tensors[m], start, count, at, steps[m]) for m, start, count, at in self._places
        ]

    def _put_back(self, weights: Grads) -> None:
        pairs = ((self.members[member], values) for member, values in weights.items())
        copy_each((p, values) for p, values in pairs if values is not None and values is not p)


def mean_of_replicas(
    compression: Compression, grads: list[Tensor], origins: Sequence[tuple[Tensor, int]]
) -> Collectives[list[Tensor]]:
    """Does what its namesake in `replicas` does, in 8 bits.

    `origins` has each gradient's parameter and first index. Every replica decodes the same bytes
    at the end, so their states stay identical.
    """
    if not grads:
        yield from (None, None)
        return []
    replicas, steps = compression.group, [compression.step_count(param) for param, _ in origins]
    dtype, size, segments, end = grads[0].dtype, replicas.size, [], 0
    for grad, (_, origin), step in zip(grads, origins, steps, strict=True):
        segments.append(Segment(grad, 0, len(grad), end, step, origin))
        end += len(grad) + -len(grad) % packets.VALUES
    sent = packets.empty(end + -end % (size * packets.VALUES), grads[0].device)
    _launch(dtype, Call(Pass.ENCODE, segments, sent, _phase_of(replicas)))
    places = [slice(segment.place, segment.place + segment.count) for segment in segments]
    del grad
    grads.clear()
    segments.clear()
    pending = replicas.all_to_all(sent, duplex=True)
    yield
    mean, own = _mean_of(pending.wait(), size, dtype), sent.view(size, -1)[replicas.rank]
    segment = Segment(mean, 0, len(mean), 0, steps[0], replicas.rank * len(mean))
    _launch(dtype, Call(Pass.ENCODE, [segment], own, _SECOND_PHASE))
    del mean, segment
    pending = replicas.all_gather_into(sent, own, duplex=True)
    yield
    return list(map(_mean_of(pending.wait(), 1, dtype).__getitem__, places))


def _phase_of(group: Group) -> int:
    """Spread evenly, so that the errors of ranks with like gradients cancel."""
    return (group.rank << 32) // group.size


def _mean_of(received: Tensor, sources: int, dtype: torch.dtype) -> Tensor:
    mean = received.new_empty(
        len(received) // sources // packets.BYTES * packets.VALUES, dtype=dtype
    )
    _launch(dtype, Call(Pass.MEAN, [Segment(mean, 0, len(mean), 0)], received, sources=sources))
    return mean


def _dense(tensors: Mapping[int, Tensor | None], dtype: torch.dtype) -> Grads:
    """Each as it is, or a copy if a kernel cannot take it so."""
    copies = {
        member: torch.empty(each.shape, dtype=dtype, device=each.device)
        for member, each in tensors.items()
        if each is not None and not (each.dtype == dtype and each.is_contiguous())
    }
    copy_each((copy, tensors[member]) for member, copy in copies.items())  # type: ignore[misc]
    return {**tensors, **copies}


def _launch(dtype: torch.dtype, task: Call) -> None:
    kernels.kernel_for("auto", packets.Coder(dtype), task.packets.device)(task)
