"""Reduce-scatters gradients during backward, and frees them as it goes.

Every rank issues the same collectives in the same order: one set per trainable bucket, one
all-reduce of facts about the pass, then a second set for buckets that received a gradient after
they had left. Only the moment at which a bucket leaves is a rank's own decision.

Reading those facts waits for the device, and a rank at which every gradient came exactly once has
nothing to learn from them. So on a GPU all ranks read only in a bucket's first pass, and from then
on only if that pass was irregular.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardq8 import _torch_private
from shardq8.comm.group import Group
from shardq8.distributed import sparse
from shardq8.distributed.buckets import Bucket
from shardq8.distributed.hooks import on_each_gradient
from shardq8.distributed.sharded_grad import GradShare, Norm, ShardedGrad
from shardq8.distributed.tally import Facts, tally
from shardq8.distributed.wire import Grads, Reduced, Wire, copy_each
from shardq8.step import checks


@dataclass(eq=False, slots=True)
class _Watched:
    param: Tensor
    name: str | None
    bucket: Bucket
    run: tuple[int, int]
    hooks: list[RemovableHandle]
    expected: int | None = None
    """The most gradients that one pass has brought it, once that is known."""

    @property
    def awaited(self) -> int:
        return 1 if self.expected is None else self.expected


class _Flight(NamedTuple):
    finish: Callable[[], Reduced]
    bucket: Bucket
    left_at: int


@dataclass
class _Backward:
    buckets: list[Bucket]
    waiting: deque[Bucket]
    """Those whose gradients have not all come."""
    missing: dict[Bucket, int]
    all_listen: bool
    task: int
    nested: bool = False
    """Whether gradients came from several passes of autograd, as under reentrant checkpointing."""
    clock: int = 0
    arrivals: dict[_Watched, int] = field(default_factory=dict)
    completed_at: dict[Bucket, int] = field(default_factory=dict)
    shares: dict[_Watched, GradShare] = field(default_factory=dict)
    blank: set[_Watched] = field(default_factory=set)
    """Those whose share is new, and is overwritten rather than added to."""
    used: set[_Watched] = field(default_factory=set)
    queued: deque[tuple[Bucket, Wire, Grads, torch.dtype]] = field(default_factory=deque)
    in_flight: deque[_Flight] = field(default_factory=deque)


class Reducer:
    def __init__(self, group: Group) -> None:
        self.enabled = True
        self._group = group
        self._watched: dict[int, _Watched] = {}
        self._members: dict[Bucket, dict[int, _Watched]] = {}
        self._sparse: dict[Tensor, list[RemovableHandle]] = {}
        self._backward: _Backward | None = None
        self._turn: dict[Bucket, float] = {}
        """Buckets leave in this order: at first the model's, reversed, and then the observed."""
        self._unobserved: set[Bucket] = set()
        self._is_irregular = False

    def watch(self, bucket: Bucket, names: Mapping[Tensor, str]) -> None:
        """`names` holds the model's parameters, in order. One that is watched already stays so."""
        self._members[bucket] = {}
        for member, param in bucket.members.items():
            if self.watches(param):
                continue
            hooks = on_each_gradient([param], weakref.WeakMethod(self._on_gradient))
            run = bucket.lanes.run(member, self._group.rank)
            watched = _Watched(param, names.get(param), bucket, run, hooks)
            self._watched[id(param)] = self._members[bucket][member] = watched
        members = set(bucket.members.values())
        self._turn[bucket] = -next((at for at, param in enumerate(names) if param in members), 0)
        self._unobserved.add(bucket)

    def watch_sparse(self, param: Tensor) -> None:
        self._sparse[param] = on_each_gradient([param], weakref.WeakMethod(self._on_sparse))

    def watches(self, param: Tensor) -> bool:
        return id(param) in self._watched or param in self._sparse

    def forget(self, param: Tensor) -> None:
        hooks = self._sparse.pop(param, [])
        if watched := self._watched.pop(id(param), None):
            hooks, members = watched.hooks, self._members[watched.bucket]
            self._members[watched.bucket] = {at: w for at, w in members.items() if w is not watched}
        for hook in hooks:
            hook.remove()
        if isinstance(param.grad, ShardedGrad):
            param.grad = None

    def stop(self) -> None:
        for param in [*self._sparse, *(watched.param for watched in self._watched.values())]:
            self.forget(param)

    def require_idle(self) -> None:
        if self._backward is not None:
            raise RuntimeError(
                "The last backward pass did not finish, so its gradients are partial."
            )

    @torch.no_grad()
    def abandon_failed_pass(self) -> None:
        if self._backward is not None and not _torch_private.in_backward():
            while self._backward.in_flight:
                self._land(self._backward)
            for watched in self._backward.blank:
                share = self._backward.shares[watched]
                share.values = share.values.new_zeros(share.count)
            self._backward = None

    def _on_sparse(self, param: Tensor) -> None:
        if self.enabled and self._backward is None:
            self._begin(param)

    def _on_gradient(self, param: Tensor) -> None:
        if not self.enabled:
            return
        backward, watched = self._backward or self._begin(param), self._watched[id(param)]
        arrivals = backward.arrivals[watched] = backward.arrivals.get(watched, 0) + 1
        backward.completed_at[watched.bucket] = backward.clock = backward.clock + 1
        if arrivals <= watched.awaited:
            backward.missing[watched.bucket] -= 1
        backward.nested |= _torch_private.backward_id() != backward.task
        if backward.nested and not backward.all_listen:
            return  # a gradient may come twice, and the others would not hear of it
        if backward.queued or (backward.waiting and not backward.missing[backward.waiting[0]]):
            with torch.no_grad():
                self._send(backward, overlap=True)
                while backward.waiting and not backward.missing[backward.waiting[0]]:
                    self._queue(backward, backward.waiting.popleft())
                    self._send(backward, overlap=True)

    def _begin(self, first: Tensor) -> _Backward:
        missing = {
            bucket: sum(awaited)
            for bucket, members in self._members.items()
            if (awaited := [w.awaited for w in members.values() if w.param.requires_grad])
        }
        buckets = sorted(missing, key=self._turn.__getitem__)
        all_listen = first.is_cpu or self._is_irregular or not self._unobserved.isdisjoint(buckets)
        task = _torch_private.backward_id()
        self._backward = _Backward(buckets, deque(buckets), missing, all_listen, task)
        _torch_private.after_backward(self._finish)
        return self._backward

    def _queue(self, backward: _Backward, bucket: Bucket) -> None:
        members = self._members[bucket]
        grads: dict[int, Tensor | None] = dict.fromkeys(bucket.members)
        grads |= {member: self._take(backward, watched) for member, watched in members.items()}
        dtypes = {backward.shares[w].values.dtype for w in members.values() if w in backward.shares}
        dtype = functools.reduce(torch.promote_types, dtypes)
        backward.queued.extend((bucket, wire, grads, dtype) for wire in bucket.wires)

    def _send(self, backward: _Backward, overlap: bool) -> None:
        """With `overlap`, a GPU is never made to wait for a collective that has only just left."""
        while backward.queued:
            bucket, wire, grads, dtype = backward.queued[0]
            if len(backward.in_flight) >= bucket.most_in_flight:
                has_just_left = backward.in_flight[0].left_at == backward.clock
                if overlap and has_just_left and bucket.most_in_flight > 1:
                    return
                self._land(backward)
            backward.queued.popleft()
            backward.in_flight.append(_Flight(wire.reduce(grads, dtype), bucket, backward.clock))

    def _take(self, backward: _Backward, watched: _Watched) -> Tensor | None:
        """Returns the local gradient, and leaves a ShardedGrad in its place."""
        param = watched.param
        if not param.requires_grad:
            return None
        grad = param.grad
        if isinstance(grad, ShardedGrad):
            if watched not in backward.shares:
                backward.used.add(watched)
            backward.blank.discard(watched)
            share = grad.share
            grad, share.unreduced, share.norm = share.unreduced, None, None
        else:
            start, stop = watched.run
            nothing = _nothing(param.grad_dtype or param.dtype, param.device)
            share = GradShare(self._group, start, stop - start, nothing)
            backward.blank.add(watched)
            param.grad = ShardedGrad.standing_for(param, share)
        if grad is not None:
            if type(grad) is not Tensor or grad.layout != torch.strided:
                checks.check_grad(grad, f"parameter {watched.name!r}")
            backward.used.add(watched)
            grad = _torch_private.with_memory(grad)
        backward.shares[watched] = share
        return grad

    def _land(self, backward: _Backward) -> None:
        finish, bucket, _ = backward.in_flight.popleft()
        copies: list[tuple[Tensor, Tensor]] = []
        sums: list[tuple[Tensor, Tensor]] = []
        for member, start, mean in finish():
            watched = self._members[bucket].get(member)
            if watched is None or (share := backward.shares.get(watched)) is None:
                continue
            is_blank = watched in backward.blank
            if is_blank and mean.numel() == share.count:
                share.values = mean.to(share.values.dtype)
                continue
            if share.values.numel() != share.count:
                share.values = share.values.new_empty(share.count)
            target = share.values.narrow(0, start - share.start, mean.numel())
            (copies if is_blank else sums).append((target, mean))
        copy_each(copies)
        if sums:
            targets, means = zip(*sums, strict=True)
            _torch_private.foreach_add_(targets, means)

    @torch.no_grad()
    def _finish(self) -> None:
        backward = self._backward
        assert backward is not None
        unsent = list(backward.waiting)
        while True:
            self._send(backward, overlap=False)
            for bucket in unsent:
                self._queue(backward, bucket)
                self._send(backward, overlap=False)
            while backward.in_flight:
                self._land(backward)
            if not (backward.shares and (unsent := self._settle(backward))):
                break
        for watched, share in backward.shares.items():
            if watched.bucket.is_replicated and watched.param.grad is not None:
                watched.param.grad = _laid_out_like(watched.param, share.values)
        for param in self._sparse:
            if param.requires_grad:
                sparse.average(param, self._group)
        self._backward = None

    def _settle(self, backward: _Backward) -> list[Bucket]:
        """Sums what the ranks know, and returns the buckets that must travel again."""
        shares, buckets = backward.shares, backward.buckets
        late = {watched.bucket for watched, share in shares.items() if share.unreduced is not None}
        arrivals = [backward.arrivals.get(watched, 0) for watched in shares]
        irregular = backward.nested or arrivals.count(1) != len(arrivals)
        own = Facts(
            [watched in backward.used for watched in shares],
            [bucket in late for bucket in buckets],
            [backward.completed_at.get(bucket, backward.clock + 1) for bucket in buckets],
            irregular,
            listeners=backward.all_listen or irregular,
        )
        # torch's own functions measure whole gradients.
        nothing = _nothing(torch.float32, next(iter(shares)).param.device)
        parts = [nothing if w.bucket.is_replicated else share.values for w, share in shares.items()]
        norms, sums = tally(self._group, parts, own)
        if sums is not None:
            again = [bucket for bucket, count in zip(buckets, sums.late, strict=True) if count]
            if sums.listeners == self._group.size:
                self._learn(backward, sums, arrivals)
            elif again:
                raise RuntimeError(
                    "Reentrant activation checkpointing has begun to reuse a weight on some ranks "
                    "only, so its gradient came too late to be reduced. Pass use_reentrant=False."
                )
            if again:
                return again
            for watched, users in zip(shares, sums.used, strict=True):
                if not users:
                    watched.param.grad = None
        for index, share in enumerate(shares.values()):
            share.norm = Norm(norms, index)
        return []

    def _learn(self, backward: _Backward, sums: Facts, arrivals: list[int]) -> None:
        """Only from sums that every rank has read, so that all stay in step."""
        self._turn |= dict(zip(backward.buckets, sums.completed_at, strict=True))
        self._unobserved.difference_update(backward.buckets)
        self._is_irregular |= bool(sums.irregular)
        for watched, count in zip(backward.shares, arrivals, strict=True):
            watched.expected = max(count, watched.expected or 0)


def _laid_out_like(param: Tensor, flat: Tensor) -> Tensor:
    """As under DDP. Fused optimizers rely on it."""
    grad = flat.view(param.shape)
    return grad if param.is_contiguous() else torch.empty_like(param, dtype=flat.dtype).copy_(grad)


@functools.cache
def _nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The values of every share that is empty, or has not landed yet."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)
