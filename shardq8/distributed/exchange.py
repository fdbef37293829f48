"""Starts the all-gather or the reduce-scatter of one transfer. Each returns the way to finish it.

On a GPU, copies are cheap and calls are dear, so a transfer is packed into one buffer. On a CPU
the copies and their page faults would take longer than the sending, so large tensors go from rank
to rank as they are.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.distributed.buckets import Bucket, copy_each
from shardq8.distributed.collectives import Group
from shardq8.distributed.partition import Transfer

DIRECT_ELEMENTS = 1 << 14
"""The mean size of a message, from which sending directly pays."""

Reduced = list[tuple[Tensor, int, Tensor]]
"""A parameter, an element of it, and the mean gradient from there on."""


def _goes_directly(group: Group, bucket: Bucket, transfer: Transfer) -> bool:
    device = bucket.params[0].device
    if group.size == 1 or device.type != "cpu" or group.reduces_natively(device):
        return False
    messages = sum(patch.rows for patch in transfer.patches)
    return transfer.columns * group.size >= messages * DIRECT_ELEMENTS


def _runs(bucket: Bucket, transfer: Transfer) -> Iterator[tuple[int, int, int, int]]:
    """A member of the bucket, a range of its elements, and their owner."""
    for patch in transfer.patches:
        for row in range(patch.rows):
            start = patch.start + row * bucket.lanes.width
            yield patch.member, start, start + patch.length, patch.rank + row


def start_gather(group: Group, bucket: Bucket, transfer: Transfer) -> Callable[[], None]:
    if _goes_directly(group, bucket, transfer):
        return _gather_directly(group, bucket, transfer)
    lane = bucket.buffer(transfer.columns, dtypes=(param.dtype for param in bucket.params))
    own = bucket.own(lane, transfer, group.rank)
    copy_each(pair for p, start, view in own for pair in _rowmajor.pair_with(view, p.data, start))
    pending = group.all_gather(lane)

    def finish() -> None:
        rows = pending()
        copy_each(
            (weights, area)
            for patch in transfer.patches
            for area, weights in bucket.pair(rows, patch, bucket.params[patch.member].data)
        )

    return finish


def _gather_directly(group: Group, bucket: Bucket, transfer: Transfer) -> Callable[[], None]:
    sends, receives, staged = [], [], []
    for member, start, stop, owner in _runs(bucket, transfer):
        weights = bucket.params[member].data
        values = _rowmajor.read(weights, start, stop)
        if owner == group.rank:
            sends += [(values, peer) for peer in group.peers]
        else:
            receives.append((values, owner))
            if not weights.is_contiguous():
                staged.append((weights, start, values))
    wait = group.exchange(sends, receives)

    def finish() -> None:
        wait()
        for weights, start, values in staged:
            _rowmajor.write(weights, start, values)

    return finish


def start_reduce(
    group: Group,
    bucket: Bucket,
    transfer: Transfer,
    grads: Sequence[Tensor | None],
    dtypes: set[torch.dtype],
) -> Callable[[], Reduced]:
    """A missing gradient counts as zero."""
    if _goes_directly(group, bucket, transfer):
        return _reduce_directly(group, bucket, transfer, grads, bucket.buffer(0, dtypes=dtypes))
    rows = bucket.buffer(group.size, transfer.columns, dtypes=dtypes)
    pairs: list[tuple[Tensor, Tensor]] = []
    for patch in transfer.patches:
        if (grad := grads[patch.member]) is None:
            bucket.area(rows, patch).zero_()
        else:
            pairs += bucket.pair(rows, patch, grad)
    copy_each(pairs)
    # Dividing first, as DDP does, keeps a 16-bit sum from overflowing.
    pending = group.reduce_scatter(rows.div_(group.size))
    return lambda: list(bucket.own(pending(), transfer, group.rank))


def _reduce_directly(
    group: Group, bucket: Bucket, transfer: Transfer, grads: Sequence[Tensor | None], like: Tensor
) -> Callable[[], Reduced]:
    sends, own = [], []
    receives: list[tuple[Tensor, int]] = []
    for member, start, stop, owner in _runs(bucket, transfer):
        grad = grads[member]
        values = like.new_zeros(stop - start) if grad is None else _rowmajor.read(grad, start, stop)
        if owner == group.rank:
            incoming = [like.new_empty(stop - start) for _ in group.peers]
            receives += zip(incoming, group.peers, strict=True)
            own.append((bucket.params[member], start, [*incoming, values]))
        else:
            sends.append((values.to(like.dtype), owner))
    wait = group.exchange(sends, receives)

    def finish() -> Reduced:
        wait()
        reduced = []
        for param, start, (first, *others) in own:
            mean = first.float().mul_(1 / group.size)
            for other in others:
                mean.add_(other, alpha=1 / group.size)
            reduced.append((param, start, mean.to(like.dtype)))
        return reduced

    return finish
