"""Reduce-scatters gradients during backward, and frees them as it goes.

Every rank issues the same collectives in the same order: one set per trainable bucket, one
all-reduce that says what was used, then a second set for buckets that received a gradient after
they had left. Only the moment at which a bucket leaves is a rank's own decision.
"""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardq8 import _torch_private
from shardq8.distributed import exchange
from shardq8.distributed.buckets import Bucket, copy_each
from shardq8.distributed.hooks import on_each_gradient
from shardq8.distributed.sharded_grad import GradShare, ShardedGrad
from shardq8.distributed.stage1 import ShardedState
from shardq8.optim import checks


@dataclass
class _Backward:
    buckets: list[Bucket]
    waiting: deque[Bucket]
    missing: dict[Bucket, int]
    arrivals: Counter[Tensor] = field(default_factory=Counter)
    last_arrival: dict[Bucket, int] = field(default_factory=dict)
    shares: dict[Tensor, GradShare] = field(default_factory=dict)
    blank: set[Tensor] = field(default_factory=set)
    """Those whose share is new, and is overwritten rather than added to."""
    used: set[Tensor] = field(default_factory=set)
    in_flight: Callable[[], exchange.Reduced] | None = None
    clock: int = 0


class Reducer:
    def __init__(self, state: ShardedState) -> None:
        self.enabled = True
        self._state = weakref.proxy(state)
        self._group = state.group
        self._bucket_of: dict[Tensor, Bucket] = {}
        self._hooks: list[Any] = []
        self._backward: _Backward | None = None
        # Learnt from earlier passes: how often a hook fires, and when a bucket is complete.
        self._expected: dict[Tensor, int] = {}
        self._turn: dict[Bucket, float] = {}

    def watch(self, buckets: Sequence[Bucket]) -> None:
        new = [bucket for bucket in buckets if bucket not in self._turn]
        if not new:
            return
        position = {param: index for index, param in enumerate(self._state.module.parameters())}
        for bucket in new:
            self._turn[bucket] = -min(position.get(param, 0) for param in bucket.params)
            self._bucket_of |= dict.fromkeys(bucket.params, bucket)
            self._hooks += on_each_gradient(bucket.params, weakref.WeakMethod(self._on_gradient))

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for param in self._bucket_of:
            if isinstance(param.grad, ShardedGrad):
                param.grad = None

    def require_idle(self) -> None:
        if self._backward is not None:
            raise RuntimeError(
                "The last backward pass did not finish, so its gradients are partial."
            )

    def abandon_failed_pass(self) -> None:
        if self._backward is not None and not _torch_private.in_backward():
            self._land(self._backward)
            for param in self._backward.blank:
                self._backward.shares[param].values.zero_()
            self._backward = None

    @torch.no_grad()
    def _on_gradient(self, param: Tensor) -> None:
        if not self.enabled:
            return
        backward = self._backward or self._begin()
        bucket = self._bucket_of[param]
        backward.arrivals[param] += 1
        backward.last_arrival[bucket] = backward.clock = backward.clock + 1
        if backward.arrivals[param] <= self._expected.get(param, 1):
            backward.missing[bucket] -= 1
        while backward.waiting and not backward.missing[backward.waiting[0]]:
            self._launch(backward, backward.waiting.popleft())

    def _begin(self) -> _Backward:
        buckets = [bucket for bucket in self._turn if any(p.requires_grad for p in bucket.params)]
        buckets.sort(key=self._turn.__getitem__)
        missing = {
            bucket: sum(self._expected.get(p, 1) for p in bucket.params if p.requires_grad)
            for bucket in buckets
        }
        self._backward = _Backward(buckets, deque(buckets), missing)
        _torch_private.after_backward(self._finish)
        return self._backward

    def _launch(self, backward: _Backward, bucket: Bucket) -> None:
        self._land(backward)
        grads = [self._take(backward, param) for param in bucket.params]
        dtypes = {backward.shares[p].values.dtype for p in bucket.params if p in backward.shares}
        for transfer in bucket.transfers:
            self._land(backward)
            backward.in_flight = exchange.start_reduce(self._group, bucket, transfer, grads, dtypes)

    def _take(self, backward: _Backward, param: Tensor) -> Tensor | None:
        """Returns the local gradient, and leaves a ShardedGrad in its place."""
        grad = param.grad
        if not param.requires_grad:
            return None
        if isinstance(grad, ShardedGrad):
            if param not in backward.shares or grad.share.unreduced is not None:
                backward.used.add(param)
            backward.blank.discard(param)
            share = grad.share
            grad, share.unreduced = share.unreduced, None
        else:
            start, stop = self._state.run(param)
            dtype = getattr(param, "grad_dtype", None) or param.dtype
            share = GradShare(self._group, start, param.new_empty(stop - start, dtype=dtype))
            backward.blank.add(param)
            param.grad = ShardedGrad.standing_for(param, share)
        if grad is not None:
            grad = _torch_private.with_memory(grad)
            checks.check_grad(param, grad, lambda p: f"parameter {self._state.name(p)!r}")
            backward.used.add(param)
        backward.shares[param], share.norm = share, None
        return grad

    def _land(self, backward: _Backward) -> None:
        if backward.in_flight is None:
            return
        finish, backward.in_flight = backward.in_flight, None
        copies, sums = [], []
        for param, start, mean in finish():
            if (share := backward.shares.get(param)) is None:
                continue
            target = share.values[start - share.start :][: mean.numel()]
            if param not in backward.blank:
                sums.append((target, mean))
            elif mean.untyped_storage().nbytes() == share.values.nbytes == mean.nbytes:
                share.values = mean.to(target.dtype)
            else:
                copies.append((target, mean))
        copy_each(copies)
        if sums:
            _torch_private.foreach_add_(*zip(*sums, strict=True))

    @torch.no_grad()
    def _finish(self) -> None:
        backward = self._backward
        assert backward is not None
        unsent = list(backward.waiting)
        while True:
            for bucket in unsent:
                self._launch(backward, bucket)
            self._land(backward)
            if not (unsent := self._settle(backward)):
                break
        for param in backward.shares:
            self._expected[param] = max(backward.arrivals[param], self._expected.get(param, 0))
        self._backward = None

    def _settle(self, backward: _Backward) -> list[Bucket]:
        """Sums what the ranks know, and returns the buckets that must travel again."""
        shares, buckets = backward.shares, backward.buckets
        late = {self._bucket_of[p] for p, share in shares.items() if share.unreduced is not None}
        facts = [
            *(param in backward.used for param in shares),
            *(bucket in late for bucket in buckets),
            *(backward.last_arrival.get(bucket, backward.clock + 1) for bucket in buckets),
        ]
        squares = _torch_private.norms([share.values for share in shares.values()]).double() ** 2
        sums = torch.cat([squares, squares.new_tensor(facts)])
        self._group.all_reduce(sums)
        norms, agreed = sums[: len(shares)].sqrt().float(), iter(sums[len(shares) :].tolist())

        unused = [param for param in shares if not next(agreed)]
        again = [bucket for bucket in buckets if next(agreed)]
        self._turn |= {bucket: next(agreed) for bucket in buckets}
        if not again:
            for share, norm in zip(shares.values(), norms, strict=True):
                share.norm = norm
            for param in unused:
                param.grad = None
        return again
