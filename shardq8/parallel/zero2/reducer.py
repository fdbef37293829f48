"""Reduce-scatters gradients during backward, and frees them as it goes.

Every rank issues the same collectives in the same order: one set per trainable bucket, one
all-reduce of facts about the pass, then a second set for buckets that received a gradient after
they had left. Only the moment at which a bucket leaves is a rank's own decision.

Reading those facts waits for the device, and a rank at which every gradient came exactly once has
nothing to learn from them. So on a GPU all ranks read only in a bucket's first pass, and from then
on only if that pass was irregular.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardq8._compat import torch_private
from shardq8.comm.hybrid import Groups
from shardq8.optim import checks
from shardq8.parallel import replicas, sparse
from shardq8.parallel.buckets import Bucket
from shardq8.parallel.hooks import HomeStream, move_last, on_each_gradient
from shardq8.parallel.scheduler import Collectives, Operation, Scheduler
from shardq8.parallel.wires import compressed
from shardq8.parallel.wires.base import Reduced
from shardq8.parallel.zero2 import landing
from shardq8.parallel.zero2.in_backward import BackwardStepper, SteppingPass
from shardq8.parallel.zero2.pass_facts import PassFacts, sum_over_ranks
from shardq8.parallel.zero2.sharded_grad import GradShard, ShardedGrad, nothing

_AFTER_ITS_STEP = (
    "A gradient came after step_in_backward=True had stepped its weight. If the model runs again "
    "during backward, as under a gradient-cached loss, use that loss from the first step on, "
    "through the model that shard returned, or leave step_in_backward out. If reentrant activation "
    "checkpointing has begun to reuse a weight, pass use_reentrant=False."
)
_ON_SOME_RANKS_ONLY = (
    "A weight has begun to get several gradients in one backward pass on some ranks only, too late "
    "to be reduced. Under reentrant activation checkpointing, pass use_reentrant=False. Use a "
    "gradient-cached loss on every rank, or stage=1."
)
_expected = operator.attrgetter("expected")


@dataclass(eq=False, slots=True)
class _Watched:
    param: Tensor
    name: str | None
    bucket: Bucket
    span: tuple[int, int]
    hooks: list[RemovableHandle]
    expected: int = 1
    """The most gradients that one pass has brought it. Until that is known, one is assumed."""
    is_known: bool = False


@dataclass
class _Backward:
    buckets: list[Bucket]
    waiting: deque[Bucket]
    """The buckets whose gradients have not all come."""
    missing: dict[Bucket, int]
    all_listen: bool
    task: int
    nested: bool = False
    """Whether gradients came from several passes of autograd, as under reentrant checkpointing."""
    clock: int = 0
    arrivals: dict[_Watched, int] = field(default_factory=dict)
    completed_at: dict[Bucket, int] = field(default_factory=dict)
    shards: dict[_Watched, GradShard] = field(default_factory=dict)
    blank: set[_Watched] = field(default_factory=set)
    """The parameters whose shard is new, and is overwritten rather than added to."""
    widened: set[_Watched] = field(default_factory=set)
    """The parameters whose shard must be in fp32 before anything is added to it."""
    used: set[_Watched] = field(default_factory=set)
    on_their_way: Counter[Bucket] = field(default_factory=Counter)
    """How many of each bucket's transfers have yet to land."""
    stepping: SteppingPass | None = None


class Reducer:
    def __init__(
        self,
        groups: Groups,
        scheduler: Scheduler,
        stepper: BackwardStepper | None,
        compression: compressed.Compression | None,
    ) -> None:
        """With `compression`, what crosses between the groups is compressed."""
        self.enabled, self.stepper, self._scheduler = True, stepper, scheduler
        self.home = HomeStream()
        torch_private.allow_foreach(ShardedGrad)
        self._group, self._shard_group, self._replicas = groups
        self._compression = compression
        self._watched: dict[int, _Watched] = {}
        self._members: dict[Bucket, dict[int, _Watched]] = {}
        self._sparse: dict[Tensor, list[RemovableHandle]] = {}
        self._backward: _Backward | None = None
        self._turn: dict[Bucket, float] = {}
        """Buckets leave in this order: at first the model's, reversed, and then the observed."""
        self._unobserved: set[Bucket] = set()
        self._unused: set[Bucket] = set()
        self._is_irregular = False
        self.before_pass: Callable[[], None] | None = None
        self.has_master_weights: set[int] = set()
        """The ids of the parameters whose gradients are summed in fp32 over several passes."""

    def watch(self, bucket: Bucket, names: Mapping[Tensor, str]) -> None:
        """Hooks the bucket's parameters that have no hook yet. `names` is in model order."""
        self._members[bucket] = {}
        for member, param in bucket.members.items():
            if self.watches(param):
                continue
            hooks = on_each_gradient([param], self._on_gradient)
            span = bucket.lanes.shard(member, self._shard_group.rank)
            watched = _Watched(param, names.get(param), bucket, span, hooks)
            self._watched[id(param)] = self._members[bucket][member] = watched
        members = set(bucket.members.values())
        self._turn[bucket] = -next((at for at, param in enumerate(names) if param in members), 0)
        self._unobserved.add(bucket)

    def watch_sparse(self, param: Tensor) -> None:
        self._sparse[param] = on_each_gradient([param], self._on_sparse)

    def watches(self, param: Tensor) -> bool:
        return id(param) in self._watched or param in self._sparse

    def turn_of(self, bucket: Bucket) -> float:
        """Returns a number that is the higher, the later in a pass its gradients come."""
        return -math.inf if bucket in self._unused else self._turn[bucket]

    @property
    def has_unobserved(self) -> bool:
        """Whether the next pass is the first for some trainable parameter."""
        return any(p.requires_grad for b in self._unobserved for p in b.members.values())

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
        if self._backward is not None and not torch_private.in_backward():
            if self._backward.stepping:
                self._backward.stepping.has_failed = True
            with self.home.entered(is_awaited=True):
                # By now a checkpoint may have been loaded.
                self._scheduler.abandon(keeps_weights=True)
                for watched in self._backward.blank:
                    if (shard := self._backward.shards[watched]).spent is None:
                        shard.values = shard.values.new_zeros(shard.count)
            self._backward = None

    def _on_sparse(self, param: Tensor) -> None:
        if self.enabled and self._backward is None:
            with self.home.entered(is_awaited=False):
                self._begin(param)

    def _on_gradient(self, param: Tensor) -> None:
        if self.home.is_current:
            self._receive(param)
            return
        grad = param.grad
        self.home.keep(grad.shard.unreduced if isinstance(grad, ShardedGrad) else grad)
        with self.home.entered(is_awaited=False):
            self._receive(param)

    def _receive(self, param: Tensor) -> None:
        if not self.enabled:
            if self.stepper:
                self.stepper.note_uses((w.name, w.param) for w in self._watched.values())
            return
        watched = self._watched[id(param)]
        has_hooks_to_come = self._backward is None and any(map(move_last, watched.hooks))
        backward = self._backward or self._begin(param)
        arrivals = backward.arrivals[watched] = backward.arrivals.get(watched, 0) + 1
        backward.completed_at[watched.bucket] = backward.clock = backward.clock + 1
        if arrivals <= watched.expected:
            backward.missing[watched.bucket] -= 1
        backward.nested |= torch_private.backward_id() != backward.task
        if backward.nested and not backward.all_listen:
            return  # a gradient may come twice, and the others would not hear of it
        if has_hooks_to_come:
            return
        waiting = backward.waiting
        if (waiting and not backward.missing[waiting[0]]) or self._scheduler.has_unsent:
            # Gradients are on only under create_graph, and no_grad takes longer than a launch.
            with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext():
                self._send_complete_buckets(backward)

    def _send_complete_buckets(self, backward: _Backward) -> None:
        scheduler, waiting = self._scheduler, backward.waiting
        scheduler.send(backward.clock)
        while waiting and not backward.missing[waiting[0]]:
            self._queue(backward, waiting.popleft())
            scheduler.send(backward.clock)

    def _begin(self, first: Tensor) -> _Backward:
        if self.before_pass:
            self.before_pass()
        for watched in self._watched.values():  # the user's hooks must see the local gradient
            for hook in watched.hooks:
                move_last(hook)
        trainable = {
            bucket: found
            for bucket, members in self._members.items()
            if (found := [watched for watched in members.values() if watched.param.requires_grad])
        }
        buckets = sorted(trainable, key=self._turn.__getitem__)
        is_in_doubt = self._is_irregular or not self._unobserved.isdisjoint(buckets)
        if self.stepper and is_in_doubt:
            _hold_doubtful(self.stepper, {bucket: trainable[bucket] for bucket in buckets})
        missing = {bucket: sum(map(_expected, found)) for bucket, found in trainable.items()}
        task = torch_private.backward_id()
        backward = _Backward(buckets, deque(buckets), missing, first.is_cpu or is_in_doubt, task)
        if self.stepper and not self.stepper.is_accumulating:
            backward.stepping = SteppingPass(self.stepper, buckets, self._scheduler)
        self._backward = backward
        torch_private.after_backward(self._on_end)
        return backward

    def _queue(self, backward: _Backward, bucket: Bucket) -> None:
        members = self._members[bucket]
        grads: dict[int, Tensor | None] = dict.fromkeys(bucket.members)
        dtypes = set()
        for member, watched in members.items():
            grads[member] = self._take(backward, watched)
            if shard := backward.shards.get(watched):
                dtypes.add(shard.dtype)
        dtype = functools.reduce(torch.promote_types, dtypes)
        if backward.stepping:
            unused = {
                m for m, w in members.items() if w in backward.shards and w not in backward.used
            }
            backward.stepping.before_reducing(bucket, [m not in unused for m in bucket.members])
        backward.on_their_way[bucket] += len(bucket.wires)
        for wire in bucket.wires:
            reducing = self._reduce(backward, bucket, wire.reduce(grads, dtype))
            self._scheduler.add(Operation("reduce", bucket.most_in_flight, reducing))

    def _reduce(
        self, backward: _Backward, bucket: Bucket, reducing: Collectives[Reduced]
    ) -> Collectives[None]:
        reduced = yield from reducing
        if self._replicas.size == 1 or bucket.is_replicated:
            self._land(backward, bucket, reduced)
        else:
            averaging = self._average_replicas(backward, bucket, reduced)
            self._scheduler.follow_with(Operation("replicas", bucket.most_in_flight, averaging))

    def _average_replicas(
        self, backward: _Backward, bucket: Bucket, reduced: Reduced
    ) -> Collectives[None]:
        """With `shard_size`, turns the means over this group into those over all groups."""
        places, grads = [each[:2] for each in reduced], [values for *_, values in reduced]
        del reduced
        if self._compression and bucket.is_compressible:
            origins = [(bucket.members[member], start) for member, start in places]
            means = yield from compressed.mean_of_replicas(self._compression, grads, origins)
        else:
            means = yield from replicas.mean_of_replicas(self._replicas, grads)
        self._land(backward, bucket, [(*p, mean) for p, mean in zip(places, means, strict=True)])

    def _take(self, backward: _Backward, watched: _Watched) -> Tensor | None:
        """Returns the local gradient, and leaves a ShardedGrad in its place."""
        param = watched.param
        if not param.requires_grad:
            return None
        grad, shard = param.grad, None
        if type(grad) is ShardedGrad:
            grad, shard = self._continue(backward, watched, grad.shard)
        if shard is None:
            (start, stop), dtype = watched.span, param.grad_dtype or param.dtype
            empty = nothing(dtype, param.device)
            shard = GradShard(self._shard_group, start, stop - start, dtype, empty)
            backward.blank.add(watched)
            param.grad = ShardedGrad.standing_for(param, shard)
        if grad is not None:
            if type(grad) is not Tensor or grad.layout != torch.strided:
                checks.check_grad(grad, f"parameter {watched.name!r}")
            backward.used.add(watched)
            grad = torch_private.with_memory(grad)
        backward.shards[watched] = shard
        return grad

    def _continue(
        self, backward: _Backward, watched: _Watched, shard: GradShard
    ) -> tuple[Tensor | None, GradShard | None]:
        """Returns the local gradient, and the earlier shard if it is to be added to that."""
        if watched not in backward.shards:
            if shard.is_unwritten_zero or shard.spent is None:
                backward.used.add(watched)
            if shard.is_unwritten_zero or shard.spent is not None:
                return shard.unreduced, None
        backward.blank.discard(watched)
        if id(watched.param) in self.has_master_weights and not shard.is_zeroed:
            backward.widened.add(watched)
        grad, shard.unreduced, shard.norm, shard.is_zeroed = shard.unreduced, None, None, False
        return grad, shard

    def _land(self, backward: _Backward, bucket: Bucket, reduced: Reduced) -> None:
        """Stores this rank's shards of the mean gradients, or adds them to those it has."""
        members, narrow = self._members[bucket], []
        first: landing.Means = []
        further: landing.Means = []
        for member, start, mean in reduced:
            if (watched := members.get(member)) and (shard := backward.shards.get(watched)):
                (first if watched in backward.blank else further).append((shard, start, mean))
                if watched in backward.widened:
                    narrow.append(shard)
        landing.store(first)
        if further:
            landing.widen(narrow)
            landing.add(further)
        backward.on_their_way[bucket] -= 1
        if backward.stepping and not backward.on_their_way[bucket]:
            backward.stepping.on_reduced(bucket)

    @torch.no_grad()
    def _on_end(self) -> None:
        with self.home.entered(is_awaited=True):
            self._finish()

    def _finish(self) -> None:
        backward = self._backward
        assert backward is not None
        unsent = list(backward.waiting)
        while True:
            self._scheduler.send()
            for bucket in unsent:
                self._queue(backward, bucket)
                self._scheduler.send()
            self._scheduler.drain()
            if not (backward.shards and (unsent := self._settle(backward))):
                break
        for watched, shard in backward.shards.items():
            if watched.bucket.is_replicated and watched.param.grad is not None:
                watched.param.grad = _laid_out_like(watched.param, shard.values)
        for param in self._sparse:
            if param.requires_grad:
                sparse.average(param, self._group)
        if backward.stepping:
            backward.stepping.finish()
        self._backward = None

    def _settle(self, backward: _Backward) -> list[Bucket]:
        """Sums what the ranks know, and returns the buckets that must travel again."""
        shards, buckets = backward.shards, backward.buckets
        late = {
            watched.bucket
            for watched, shard in shards.items()
            if shard.unreduced is not None or type(watched.param.grad) is Tensor
        }
        arrivals = [backward.arrivals.get(watched, 0) for watched in shards]
        irregular = backward.nested or arrivals.count(1) != len(arrivals)
        own = PassFacts(
            [watched in backward.used for watched in shards],
            [bucket in late for bucket in buckets],
            [backward.completed_at.get(bucket, backward.clock + 1) for bucket in buckets],
            irregular,
            listeners=backward.all_listen or irregular,
        )
        # torch's own functions measure whole gradients, and the first group speaks for all.
        empty = nothing(torch.float32, next(iter(shards)).param.device)
        parts = [
            empty if watched.bucket.is_replicated or self._replicas.rank else shard.for_norm
            for watched, shard in shards.items()
        ]
        norms, sums = sum_over_ranks(self._group, parts, own)
        if sums is not None:
            again = [bucket for bucket, count in zip(buckets, sums.late, strict=True) if count]
            if backward.stepping and not backward.stepping.stepped.isdisjoint(again):
                raise RuntimeError(_AFTER_ITS_STEP)
            if sums.listeners == self._group.size:
                self._learn(backward, sums, arrivals)
            elif again:
                raise RuntimeError(_ON_SOME_RANKS_ONLY)
            if again:
                return again
            for watched, users in zip(shards, sums.used, strict=True):
                if not users:
                    watched.param.grad = None
        for index, shard in enumerate(shards.values()):
            shard.norm = norms, index
        return []

    def _learn(self, backward: _Backward, sums: PassFacts, arrivals: list[int]) -> None:
        """Adapts later passes to this one. Every rank has read these sums, so all stay in step."""
        self._turn |= dict(zip(backward.buckets, sums.completed_at, strict=True))
        self._unobserved.difference_update(backward.buckets)
        used = itertools.compress(backward.shards, sums.used)
        self._unused = set(backward.buckets) - {watched.bucket for watched in used}
        self._is_irregular |= bool(sums.irregular)
        for watched, count in zip(backward.shards, arrivals, strict=True):
            watched.expected = max(count, watched.expected) if watched.is_known else count
            watched.is_known = True


def _laid_out_like(param: Tensor, flat: Tensor) -> Tensor:
    """Gives a gradient its parameter's strides, as DDP does. Fused optimizers rely on that."""
    grad = flat.view(param.shape)
    return grad if param.is_contiguous() else torch.empty_like(param, dtype=flat.dtype).copy_(grad)


def _hold_doubtful(stepper: BackwardStepper, trainable: Mapping[Bucket, list[_Watched]]) -> None:
    every = [watched for found in trainable.values() for watched in found]
    for watched in every:
        # Waiting for it would keep all later gradients whole, in a job that has no room for them.
        if not watched.is_known and stepper.seems_unused(watched.param):
            watched.expected, watched.is_known = 0, True
    stepper.note_uses((watched.name, watched.param) for watched in every)
    stepper.agree_on_held(list(trainable), {w.bucket for w in every if w.expected == 0})
